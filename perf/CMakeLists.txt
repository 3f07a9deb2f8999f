ferry_library(perf FOLDERS common LINKS ferry_tensor nlohmann_json::nlohmann_json)
ferry_library(bench FOLDERS bench LINKS ferry_perf ferry_devices ferry_hardware)

foreach(program scale scenarios)
  add_executable(${program})
  ferry_sources(${program} ${program})
  target_link_libraries(${program} PRIVATE ferry_perf ferry_api)
endforeach()
# GCC 12 reports this wrongly where a TensorGroup is made from a list.
target_compile_options(scenarios PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-free-nonheap-object>)

add_executable(baselines)
ferry_sources(baselines baselines)
target_link_libraries(baselines PRIVATE ferry_perf OpenSSL::SSL)

# One is preloaded beside any UCX and the other goes into QEMU, so they link nothing of ours.
foreach(probe instruction_counter verbs_probe)
  add_library(${probe} MODULE probes/${probe}.cc)
  target_include_directories(${probe} PRIVATE ${PROJECT_SOURCE_DIR})
endforeach()
target_include_directories(verbs_probe SYSTEM PRIVATE
  ${VERBS_INCLUDE_DIR} $<TARGET_PROPERTY:UCX::UCX,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(verbs_probe PRIVATE ${CMAKE_DL_LIBS})
