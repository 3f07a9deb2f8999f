ferry_folder(perf
  bench.cc
  bench_peer.cc
  child_process.cc
  gpu_twin.cc
  report.cc
  stamped_buffer.cc
  LINKS ferry_devices nlohmann_json::nlohmann_json)

ferry_folder(scale scale_links.cc scale_master.cc LINKS ferry_perf ferry_api)
add_executable(scale scale_main.cc)
target_link_libraries(scale PRIVATE ferry_scale)

ferry_folder(scenarios scenario_blocks.cc scenario_graphs.cc scenario_jobs.cc scenario_weights.cc
  LINKS ferry_perf ferry_api)
add_executable(scenarios scenarios_main.cc)
target_link_libraries(scenarios PRIVATE ferry_scenarios)
