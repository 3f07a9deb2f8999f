ferry_library(dataplane LINKS ferry_devices ferry_telemetry ferry_proto UCX::UCX ${CMAKE_DL_LIBS})
target_include_directories(ferry_dataplane SYSTEM PRIVATE ${VERBS_INCLUDE_DIR})
