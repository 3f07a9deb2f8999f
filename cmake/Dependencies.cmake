list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json 3.10 CONFIG REQUIRED)
find_package(CLI11 2.1 CONFIG REQUIRED)
find_package(OpenSSL 1.1.1 REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(Libevent REQUIRED IMPORTED_TARGET libevent_extra>=2.1 libevent_core)
pkg_check_modules(Highway REQUIRED IMPORTED_TARGET libhwy>=1.0.3)
pkg_check_modules(Zstd REQUIRED IMPORTED_TARGET libzstd>=1.4)
find_package(LibLZMA REQUIRED)
find_package(SQLite3 3.24 REQUIRED)
find_package(UCX 1.13 MODULE REQUIRED)

# Debian's protobuf has no CMake package, and newer ones need theirs to bring in Abseil.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

# Only rdma-core's headers: the library is opened at run time.
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h REQUIRED)

# Only cuda.h and the compiler, for one kernel: the driver is opened at run time.
set(TENSORFERRY_HAS_CUDA OFF)
if(TENSORFERRY_CUDA)
  find_program(CUDA_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  get_filename_component(nvcc_folder ${CUDA_NVCC} REALPATH)
  get_filename_component(nvcc_folder ${nvcc_folder} DIRECTORY)
  find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${nvcc_folder}/../include
            ${nvcc_folder}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
  if(CUDA_NVCC AND CUDA_INCLUDE_DIR)
    set(TENSORFERRY_HAS_CUDA ON)
  endif()
endif()
if(NOT TENSORFERRY_HAS_CUDA)
  message(STATUS "Left out: GPU memory and its tests. They need TENSORFERRY_CUDA, and the CUDA "
                 "toolkit's nvcc on the PATH or under -DCUDAToolkit_ROOT")
endif()
