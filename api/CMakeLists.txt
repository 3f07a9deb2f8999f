ferry_library(api LINKS ferry_worker)

# The one library that users link.
add_library(tensorferry SHARED
  $<TARGET_OBJECTS:ferry_api> $<TARGET_OBJECTS:ferry_base> $<TARGET_OBJECTS:ferry_tensor>)
add_library(tensorferry::tensorferry ALIAS tensorferry)
target_include_directories(tensorferry PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(tensorferry PUBLIC cxx_std_20)
target_link_libraries(tensorferry
  PUBLIC absl::inlined_vector absl::status absl::statusor absl::time
  PRIVATE ferry_worker)
target_link_options(tensorferry PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
# A release keeps source compatibility only, so each minor version has its own SONAME.
set_target_properties(tensorferry PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
