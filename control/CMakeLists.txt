ferry_library(control LINKS ferry_formats ferry_telemetry ferry_services nlohmann_json::nlohmann_json OpenSSL::SSL PkgConfig::Libevent SQLite::SQLite3)
