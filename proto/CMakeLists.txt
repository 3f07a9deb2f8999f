# Protobuf aborts a process in which two files have one name, so ours are tensorferry/proto/*.
set(root ${PROJECT_BINARY_DIR}/generated)
set(protoc protobuf::protoc -Itensorferry/proto=${CMAKE_CURRENT_SOURCE_DIR})
set(messages control directory graph health jobs journal link peer profiler reflection)
list(TRANSFORM messages APPEND .proto OUTPUT_VARIABLE protos)
list(APPEND protos services.proto)
list(TRANSFORM messages REPLACE ".+" "${root}/tensorferry/proto/\\0.pb.cc")
set(services ${root}/tensorferry/proto/services.pb.cc ${root}/tensorferry/proto/services.grpc.pb.cc)
string(REPLACE ".cc" ".h" headers "${messages};${services}")
list(TRANSFORM protos PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)

# Files that come out the same keep their times, so that one changed proto does not rebuild all.
set(fresh ${CMAKE_CURRENT_BINARY_DIR}/fresh)
file(MAKE_DIRECTORY ${fresh} ${root}/tensorferry/proto)
set(generated ${messages} ${services} ${headers})
string(REPLACE ${root} ${fresh} fresh_files "${generated}")
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${protoc} --cpp_out=${fresh} ${protos}
  COMMAND ${protoc} --grpc_out=${fresh} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/services.proto
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${fresh_files} ${root}/tensorferry/proto
  DEPENDS ${protos})

add_library(ferry_proto STATIC ${messages})
target_link_libraries(ferry_proto PUBLIC ferry_common protobuf::libprotobuf)
add_library(ferry_services STATIC ${services})
target_link_libraries(ferry_services PUBLIC ferry_proto gRPC::grpc++)
# Generated files all use the same file-local names.
set_target_properties(ferry_proto ferry_services PROPERTIES UNITY_BUILD OFF)
foreach(target ferry_proto ferry_services)
  target_precompile_headers(${target} REUSE_FROM ferry_precompiled)
  # No tensor passes through this code, so it is built quickly. Clang's precompiled
  # header would refuse another level.
  target_compile_options(${target} PRIVATE -w $<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:-O1>)
endforeach()
