ferry_library(telemetry LINKS ferry_base prometheus-cpp::core)
