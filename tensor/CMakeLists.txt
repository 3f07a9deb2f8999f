ferry_library(tensor LINKS ferry_base LibLZMA::LibLZMA PkgConfig::Highway PkgConfig::Zstd)

# Highway includes each kernel's file again for every instruction set.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cc)
set_source_files_properties(${kernels} PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
