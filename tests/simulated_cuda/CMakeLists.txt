# The simulated CUDA driver. It is never installed, and is used only where LD_LIBRARY_PATH names it.
add_library(simulated_cuda SHARED
  capture.cc
  devices.cc
  kernel.cc
  memory.cc
  peer_memory.cc
  streams.cc
  unsupported.cc
  virtual_memory.cc)
target_include_directories(simulated_cuda PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(simulated_cuda SYSTEM PRIVATE ${CUDA_INCLUDE_DIR} ${VERBS_INCLUDE_DIR})
target_link_libraries(simulated_cuda PRIVATE ${CMAKE_DL_LIBS})

# Stands in for PyTorch's allocator, whose own needs a real driver.
add_library(simulated_torch SHARED torch_allocator.cc)
target_include_directories(simulated_torch SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
target_link_libraries(simulated_torch PRIVATE simulated_cuda)
set_target_properties(simulated_torch PROPERTIES OUTPUT_NAME torch_cuda UNITY_BUILD OFF
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated-torch)

add_library(simulated_nvml SHARED nvml.cc)
add_dependencies(simulated_cuda simulated_nvml)

set_target_properties(simulated_cuda simulated_nvml PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated-gpu SOVERSION 1)
set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME cuda UNITY_BUILD OFF)
set_target_properties(simulated_nvml PROPERTIES OUTPUT_NAME nvidia-ml)
