# What every target of the project compiles with.
add_library(ferry_common INTERFACE)
target_include_directories(ferry_common INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(ferry_common SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/generated ${PROJECT_BINARY_DIR}/generated/tensorferry)
target_link_libraries(ferry_common INTERFACE
  absl::cord absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::node_hash_map
  absl::status absl::statusor absl::str_format absl::strings absl::synchronization absl::time
  Threads::Threads)
# A precompiled header is used only where the same macros are defined.
target_compile_definitions(ferry_common INTERFACE
  $<TARGET_PROPERTY:protobuf::libprotobuf,INTERFACE_COMPILE_DEFINITIONS>)

# The one precompiled header, which all folders reuse.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/empty.cc CONTENT "")
add_library(ferry_precompiled OBJECT ${PROJECT_BINARY_DIR}/generated/empty.cc)
target_link_libraries(ferry_precompiled PRIVATE ferry_common protobuf::libprotobuf)
target_precompile_headers(ferry_precompiled PRIVATE
  <algorithm> <complex> <condition_variable> <deque> <functional> <list> <map> <memory> <mutex>
  <optional> <set> <span> <stop_token> <string> <thread> <vector>
  <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h>
  <absl/container/inlined_vector.h> <absl/status/statusor.h> <absl/strings/str_cat.h>
  <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/time/time.h>
  <google/protobuf/message.h> <google/protobuf/map.h>)

# ferry_sources(TARGET FOLDER...) adds the .cc files in these folders and those below them. A unity
# build compiles each folder as one file, so file-local names must be unique within a folder.
function(ferry_sources target)
  list(TRANSFORM ARGN APPEND /*.cc)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN})
  if(NOT TENSORFERRY_HAS_CUDA)
    list(FILTER sources EXCLUDE REGEX "^cuda/")
  endif()
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${target}/${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
endfunction()

# ferry_library(NAME [FOLDERS folders...] [LINKS libraries...]) makes the static library ferry_NAME,
# by default from the whole of the current folder.
function(ferry_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;LINKS")
  if(NOT arg_FOLDERS)
    set(arg_FOLDERS ${CMAKE_CURRENT_SOURCE_DIR})
  endif()
  add_library(ferry_${name} STATIC)
  ferry_sources(ferry_${name} ${arg_FOLDERS})
  target_link_libraries(ferry_${name} PUBLIC ferry_common ${arg_LINKS})
  target_precompile_headers(ferry_${name} REUSE_FROM ferry_precompiled)
endfunction()
