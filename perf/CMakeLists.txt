ferry_folder(perf child_process.cc stamped_buffer.cc LINKS ferry_base nlohmann_json::nlohmann_json)

ferry_folder(bench
  bench/agent.cc
  bench/baseline.cc
  bench/bench.cc
  bench/chart.cc
  bench/findings.cc
  bench/fleet.cc
  bench/flow_end.cc
  bench/gpu_twin.cc
  bench/html.cc
  bench/records.cc
  bench/row.cc
  bench/schedule.cc
  bench/tables.cc
  bench/trial.cc
  bench/works.cc
  LINKS ferry_perf ferry_dataplane)

ferry_folder(scale scale_links.cc scale_master.cc LINKS ferry_perf ferry_api)
add_executable(scale scale_main.cc)
target_link_libraries(scale PRIVATE ferry_scale)

ferry_folder(scenarios
  scenario_blocks.cc scenario_counts.cc scenario_graphs.cc scenario_jobs.cc scenario_recording.cc
  scenario_weights.cc
  LINKS ferry_perf ferry_api)
add_executable(scenarios scenarios_main.cc)
target_link_libraries(scenarios PRIVATE ferry_scenarios)
