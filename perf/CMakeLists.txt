ferry_folder(perf
  bench.cc
  bench_peer.cc
  child_process.cc
  report.cc
  stamped_buffer.cc
  LINKS ferry_base nlohmann_json::nlohmann_json)
