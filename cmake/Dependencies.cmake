list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json 3.10 CONFIG REQUIRED)
find_package(CLI11 2.1 CONFIG REQUIRED)
find_package(UCX 1.13 MODULE REQUIRED)

# Debian's protobuf has no CMake package, and newer ones need theirs to bring in Abseil.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

# Only rdma-core's headers: the library is opened at run time.
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h REQUIRED)
