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

# ferry_folder(NAME SOURCES... [LINKS libraries...]) makes the static library ferry_NAME.
function(ferry_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LINKS)
  add_library(ferry_${name} STATIC ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(ferry_${name} PUBLIC ferry_common ${arg_LINKS})
  target_precompile_headers(ferry_${name} REUSE_FROM ferry_precompiled)
endfunction()
