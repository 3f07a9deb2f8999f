ferry_folder(perf
  bench.cc
  bench_peer.cc
  child_process.cc
  gpu_twin.cc
  report.cc
  stamped_buffer.cc
  LINKS ferry_devices nlohmann_json::nlohmann_json)
