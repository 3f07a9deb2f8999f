ferry_folder(base
  box.cc
  clock.cc
  credentials.cc
  device_name.cc
  dtype.cc
  elementwise.cc
  event.cc
  launch.cc
  log.cc
  metrics_page.cc
  network.cc
  port_range.cc
  status.cc
  strided.cc
  system.cc
  text.cc
  timeline.cc
  transport.cc
  version.cc
  LINKS prometheus-cpp::core)
set_source_files_properties(version.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS TENSORFERRY_VERSION="${PROJECT_VERSION}")
