# The command reads the hardware too. It cannot link the rest, because the shared library has that
# and Protobuf aborts a process with two copies of a message.
ferry_library(hardware FOLDERS hardware LINKS ferry_base ${CMAKE_DL_LIBS})
target_include_directories(ferry_hardware SYSTEM PRIVATE ${VERBS_INCLUDE_DIR})

ferry_library(dataplane FOLDERS backends engine link transfer transport wire
              LINKS ferry_hardware ferry_devices ferry_telemetry ferry_proto UCX::UCX OpenSSL::SSL)
