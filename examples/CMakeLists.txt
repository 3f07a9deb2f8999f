add_executable(send_receive send_receive.cc)
target_link_libraries(send_receive PRIVATE tensorferry::tensorferry)

# A plug-in must not link the library: the process that loads it has its own.
add_library(scale_plugin MODULE scale_plugin.cc)
target_include_directories(scale_plugin PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(scale_plugin PRIVATE absl::inlined_vector absl::statusor)
set_target_properties(scale_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
