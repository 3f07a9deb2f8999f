ferry_library(devices LINKS ferry_tensor ${CMAKE_DL_LIBS})

if(NOT TENSORFERRY_HAS_CUDA)
  target_sources(ferry_devices PRIVATE cuda/absent.cc)
  return()
endif()

set_source_files_properties(cuda/absent.cc PROPERTIES HEADER_FILE_ONLY ON)
set(kernels ${PROJECT_BINARY_DIR}/generated/devices/cuda/kernels)
add_custom_command(OUTPUT ${kernels}.ptx.inc ${kernels}.fatbin.inc
  COMMAND ${CMAKE_COMMAND} -DNVCC=${CUDA_NVCC} -DHOST_COMPILER=${CMAKE_CXX_COMPILER}
          -DROOT=${PROJECT_SOURCE_DIR} -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu
          -DOUTPUT=${kernels} -P ${PROJECT_SOURCE_DIR}/cmake/EmbedKernel.cmake
  DEPENDS cuda/kernels.cu cuda/change_kernels.h cuda/checksum_kernel.h cuda/copy_kernel.h
          cuda/elementwise_kernel.h layout_part.h ../tensor/elements.h ../tensor/float_formats.h
          ../tensor/strided_index.h ../cmake/EmbedKernel.cmake
  COMMENT "Compiling kernels.cu")
target_sources(ferry_devices PRIVATE ${kernels}.ptx.inc ${kernels}.fatbin.inc)
target_include_directories(ferry_devices SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
