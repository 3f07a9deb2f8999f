cmake_minimum_required(VERSION 3.22)
project(tensorferry VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Moves tensors between processes over shared memory, RDMA or TCP")

option(TENSORFERRY_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TENSORFERRY_CUDA "Support GPU memory, if the CUDA toolkit is found" ON)
option(TENSORFERRY_PYTHON "Build the Python module" OFF)
option(TENSORFERRY_FUZZERS "Build the fuzzers; needs Clang" OFF)
option(TENSORFERRY_WERROR "Treat warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Folders.cmake)

foreach(folder base tensor telemetry proto formats devices dataplane control runtime graph jobs
        worker api perf cli examples)
  add_subdirectory(${folder})
endforeach()

if(TENSORFERRY_PYTHON)
  add_subdirectory(python)
endif()

if(NOT SKBUILD)  # A wheel has its own layout.
  include(cmake/Install.cmake)
endif()

if(TENSORFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
