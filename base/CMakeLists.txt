ferry_library(base)
target_compile_definitions(ferry_base PRIVATE TENSORFERRY_VERSION="${PROJECT_VERSION}")
