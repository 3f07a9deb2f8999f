find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_library(ferry_test_precompiled OBJECT ${PROJECT_BINARY_DIR}/generated/empty.cc)
target_link_libraries(ferry_test_precompiled PUBLIC ferry_common GTest::gmock protobuf::libprotobuf)
# Tests are mostly templates, and optimising them takes longer than running them.
target_compile_options(ferry_test_precompiled PUBLIC -Og -Wno-dangling-else)
# Tests drive single parts from one thread, often from lambdas that the analysis cannot follow.
target_compile_options(ferry_test_precompiled PUBLIC $<$<CXX_COMPILER_ID:Clang>:-Wno-thread-safety>)
target_precompile_headers(ferry_test_precompiled PRIVATE
  <future> <list> <random> <thread> <gmock/gmock.h> <absl/container/flat_hash_map.h>
  <absl/status/statusor.h> <google/protobuf/message.h> <google/protobuf/map.h>)

# ferry_test_code(NAME LIBRARIES...) compiles tests/NAME.
function(ferry_test_code name)
  add_library(${name}_test_code OBJECT)
  ferry_sources(${name}_test_code ${name})
  target_link_libraries(${name}_test_code PUBLIC ${ARGN} ferry_test_precompiled)
  target_precompile_headers(${name}_test_code REUSE_FROM ferry_test_precompiled)
endfunction()

# The same, and links it into NAME_tests, whose tests get the label NAME.
function(ferry_tests name)
  ferry_test_code(${name} ${ARGN})
  add_executable(${name}_tests)
  target_link_libraries(${name}_tests PRIVATE ${name}_test_code)
  gtest_discover_tests(${name}_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS ${name} TIMEOUT 300)
endfunction()

# The parts of test-cluster, which is fabric/run.
ferry_library(test_remote FOLDERS fabric/remote LINKS ferry_perf)
ferry_library(line_rate FOLDERS fabric/line_rate LINKS ferry_perf ferry_hardware)
add_executable(test_host)
ferry_sources(test_host fabric/program)
target_link_libraries(test_host PRIVATE ferry_test_remote ferry_line_rate ferry_devices tensorferry)
foreach(target ferry_test_remote ferry_line_rate test_host)
  target_compile_options(${target} PRIVATE -Og)
  set_target_properties(${target} PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
endforeach()

# One part at a time, with no network.
ferry_tests(unit ferry_line_rate ferry_bench ferry_api GTest::gmock_main)
# Several workers in one process.
ferry_tests(cluster ferry_api GTest::gmock_main ${CMAKE_DL_LIBS})
# The shared library, between processes, over every back end.
ferry_tests(conformance ferry_test_remote tensorferry)
# These skip unless `scripts/test rdma` runs them.
ferry_tests(rdma ferry_api GTest::gmock_main)

# Where tensors live. Several programs link these, so each is an object file of its own.
set_source_files_properties(conformance/host/host_memory.cc cuda/gpu_data.cc cuda/mirrored_memory.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The fault suite. `scripts/test soak` runs it for longer.
ferry_test_code(soak ferry_perf tensorferry)
add_executable(soak "$<FILTER:$<TARGET_OBJECTS:conformance_test_code>,INCLUDE,host_memory>")
target_link_libraries(soak PRIVATE soak_test_code)
foreach(arena shm tcp hosts)
  add_test(NAME soak.${arena}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/soak/run $<TARGET_FILE:soak> ${arena} 18 1)
  set_tests_properties(soak.${arena} PROPERTIES LABELS soak COST 100 TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()

add_test(NAME example.send_receive COMMAND send_receive)
set_tests_properties(example.send_receive PROPERTIES LABELS cluster TIMEOUT 300)

# Coverage slows the build and every test, so only what the fuzzers reach has it. The precompiled
# header would refuse the short form, -fsanitize=fuzzer-no-link.
set(coverage -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp,indirect-calls)
if(TENSORFERRY_FUZZERS)
  foreach(library base tensor formats dataplane)
    target_compile_options(ferry_${library} PRIVATE ${coverage})
  endforeach()
endif()
# libFuzzer's programs where the compiler has it. Elsewhere they are only known to the linter.
foreach(parser delta device_name frame npy safetensors socket)
  if(TENSORFERRY_FUZZERS)
    add_executable(fuzz_${parser} fuzz/${parser}.cc)
    target_compile_options(fuzz_${parser} PRIVATE ${coverage})
    target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${parser} OBJECT EXCLUDE_FROM_ALL fuzz/${parser}.cc)
  endif()
  target_link_libraries(fuzz_${parser} PRIVATE ferry_dataplane ferry_formats)
endforeach()

if(TENSORFERRY_HAS_CUDA)
  add_subdirectory(simulated_cuda)
  # The conformance suite again, and what only GPUs have. `scripts/test cuda` runs them.
  ferry_test_code(cuda ferry_test_remote tensorferry ${CMAKE_DL_LIBS})
  target_include_directories(cuda_test_code SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
  add_executable(cuda_tests
    "$<FILTER:$<TARGET_OBJECTS:conformance_test_code>,EXCLUDE,conformance.host>")
  target_link_libraries(cuda_tests PRIVATE cuda_test_code)
  add_dependencies(cuda_tests simulated_cuda)
  add_executable(cuda_soak
    "$<FILTER:$<TARGET_OBJECTS:cuda_test_code>,INCLUDE,gpu_data|mirrored_memory>")
  target_link_libraries(cuda_soak PRIVATE soak_test_code ${CMAKE_DL_LIBS})
  add_dependencies(cuda_soak simulated_cuda)
endif()
