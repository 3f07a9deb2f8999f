ferry_library(formats LINKS ferry_tensor nlohmann_json::nlohmann_json)
