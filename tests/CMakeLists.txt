find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_library(ferry_test_precompiled OBJECT ${PROJECT_BINARY_DIR}/generated/empty.cc)
target_link_libraries(ferry_test_precompiled PUBLIC ferry_common GTest::gmock protobuf::libprotobuf)
# Tests are mostly templates, and optimising them takes longer than running them.
target_compile_options(ferry_test_precompiled PUBLIC -Og -Wno-dangling-else)
target_precompile_headers(ferry_test_precompiled PRIVATE
  <future> <list> <random> <thread> <gmock/gmock.h> <absl/container/flat_hash_map.h>
  <absl/status/statusor.h> <google/protobuf/message.h> <google/protobuf/map.h>)

# ferry_test_code(NAME SOURCES... LINKS libraries...) compiles files of tests/NAME.
function(ferry_test_code name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LINKS)
  list(TRANSFORM arg_UNPARSED_ARGUMENTS PREPEND ${name}/)
  add_library(${name}_test_code OBJECT ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}_test_code PUBLIC ${arg_LINKS} ferry_test_precompiled)
  target_precompile_headers(${name}_test_code REUSE_FROM ferry_test_precompiled)
endfunction()

# The same, and links them into NAME_tests, whose tests get the label NAME.
function(ferry_tests name)
  ferry_test_code(${name} ${ARGN})
  add_executable(${name}_tests)
  target_link_libraries(${name}_tests PRIVATE ${name}_test_code)
  gtest_discover_tests(${name}_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS ${name} TIMEOUT 300)
endfunction()

# One part at a time, with no network.
ferry_tests(unit
  available_memory_test.cc
  backoff_test.cc
  bench_test.cc
  checksum_test.cc
  device_name_test.cc
  dispatcher_test.cc
  launch_test.cc
  link_property_test.cc
  link_test.cc
  master_logic_test.cc
  memory_pool_test.cc
  overlap_test.cc
  path_choice_test.cc
  rdma_ports_test.cc
  settings_test.cc
  stamped_buffer_test.cc
  strided_test.cc
  tensor_file_test.cc
  text_and_network_test.cc
  timeline_test.cc
  LINKS ferry_jobs ferry_bench GTest::gmock_main)

# Several workers in one process.
ferry_tests(cluster
  coordination_test.cc
  graph_building_test.cc
  graph_steps_test.cc
  job_faults_test.cc
  jobs_test.cc
  lifecycle_test.cc
  planes_test.cc
  pools_test.cc
  rendezvous_test.cc
  servers_test.cc
  session_manager_test.cc
  sessions_test.cc
  versions_test.cc
  LINKS ferry_api GTest::gmock_main ${CMAKE_DL_LIBS})

# The shared library, between processes, over every transport.
ferry_tests(conformance
  destinations_test.cc
  ending_test.cc
  faults_test.cc
  flow_control_test.cc
  graphs_test.cc
  harness.cc
  host_memory.cc
  jobs_test.cc
  matching_test.cc
  pools_test.cc
  tensors_test.cc
  weights_test.cc
  LINKS ferry_perf tensorferry)

# These skip unless `scripts/test rdma` runs them.
ferry_tests(rdma
  rdma_test.cc
  LINKS ferry_api GTest::gmock_main)

# The fault suite. `scripts/test soak` runs it for longer.
ferry_test_code(soak
  conductor.cc
  main.cc
  traffic.cc
  worker.cc
  LINKS ferry_perf tensorferry)
add_executable(soak "$<FILTER:$<TARGET_OBJECTS:conformance_test_code>,INCLUDE,host_memory>")
target_link_libraries(soak PRIVATE soak_test_code)
foreach(arena shm tcp hosts)
  add_test(NAME soak.${arena}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/soak/run $<TARGET_FILE:soak> ${arena} 18 1)
  set_tests_properties(soak.${arena} PROPERTIES LABELS soak TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()

add_test(NAME example.send_receive COMMAND send_receive)
set_tests_properties(example.send_receive PROPERTIES LABELS cluster TIMEOUT 300)

# libFuzzer's programs where the compiler has it. Elsewhere they are only known to the linter.
foreach(parser device_name frame npy safetensors)
  if(TENSORFERRY_FUZZERS)
    add_executable(fuzz_${parser} fuzz/${parser}.cc)
    target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${parser} OBJECT EXCLUDE_FROM_ALL fuzz/${parser}.cc)
  endif()
  target_link_libraries(fuzz_${parser} PRIVATE ferry_dataplane ferry_formats)
endforeach()

if(TENSORFERRY_HAS_CUDA)
  add_subdirectory(cuda/driver)
  # The conformance suite again, and what only GPUs have. `scripts/test cuda` runs them.
  ferry_test_code(cuda
    faults_test.cc
    gpu_data.cc
    graphs_test.cc
    jobs_test.cc
    mirrored_memory.cc
    paths_test.cc
    sharing_test.cc
    snapshots_test.cc
    streams_test.cc
    LINKS ferry_perf tensorferry ${CMAKE_DL_LIBS})
  target_include_directories(cuda_test_code SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
  add_executable(cuda_tests
    "$<FILTER:$<TARGET_OBJECTS:conformance_test_code>,EXCLUDE,destinations_test|graphs_test|host_memory|jobs_test|pools_test|weights_test>")
  target_link_libraries(cuda_tests PRIVATE cuda_test_code)
  add_dependencies(cuda_tests simulated_cuda)
  add_executable(cuda_soak
    "$<FILTER:$<TARGET_OBJECTS:cuda_test_code>,INCLUDE,gpu_data|mirrored_memory>")
  target_link_libraries(cuda_soak PRIVATE soak_test_code ${CMAKE_DL_LIBS})
  add_dependencies(cuda_soak simulated_cuda)
endif()
