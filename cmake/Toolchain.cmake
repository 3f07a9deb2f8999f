set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# -O3 takes longer to build and is no faster here.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# One compiler run for each folder halves a cold build.
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)

add_compile_options(-pthread -Wall -Wextra $<$<BOOL:${TENSORFERRY_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 reports these wrongly inside std::string, std::optional and absl::InlinedVector.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized -Wno-uninitialized)
  # In a unity build it takes each source file for a header.
  add_compile_options(-Wno-subobject-linkage)
  # It would merge the code of two kinds of absl::InlinedVector, and then warn that their sizes differ.
  add_compile_options(-fno-ipa-icf)
else()
  add_compile_options(-Wthread-safety)
endif()
# RUNPATH rather than RPATH, so that LD_LIBRARY_PATH can choose another UCX.
add_link_options(LINKER:--enable-new-dtags LINKER:--as-needed)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()
