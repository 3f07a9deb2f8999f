ferry_library(devices LINKS ferry_tensor ${CMAKE_DL_LIBS})

if(NOT TENSORFERRY_HAS_CUDA)
  target_sources(ferry_devices PRIVATE cuda/absent.cc)
  return()
endif()

set_source_files_properties(cuda/absent.cc PROPERTIES HEADER_FILE_ONLY ON)
foreach(kernel elementwise_kernel pack_kernel)
  set(ptx ${PROJECT_BINARY_DIR}/generated/devices/cuda/${kernel}.ptx)
  add_custom_command(OUTPUT ${ptx}.inc
    COMMAND ${CMAKE_COMMAND} -DNVCC=${CUDA_NVCC} -DHOST_COMPILER=${CMAKE_CXX_COMPILER}
            -DROOT=${PROJECT_SOURCE_DIR} -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/cuda/${kernel}.cu
            -DPTX=${ptx} -P ${PROJECT_SOURCE_DIR}/cmake/EmbedKernel.cmake
    DEPENDS cuda/${kernel}.cu cuda/${kernel}.h cuda/global_memory.h ../tensor/elements.h
            ../tensor/strided_index.h ../cmake/EmbedKernel.cmake
    COMMENT "Compiling ${kernel}.cu")
  target_sources(ferry_devices PRIVATE ${ptx}.inc)
endforeach()
target_include_directories(ferry_devices SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
