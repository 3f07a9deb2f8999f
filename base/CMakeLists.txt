ferry_folder(base
  available_memory.cc
  box.cc
  checksum.cc
  child_sockets.cc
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
  overlap.cc
  port_range.cc
  resources.cc
  settings.cc
  socket_address.cc
  status.cc
  strided.cc
  system.cc
  text.cc
  timeline.cc
  transport.cc
  version.cc
  LINKS prometheus-cpp::core LibLZMA::LibLZMA)
set_source_files_properties(version.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS TENSORFERRY_VERSION="${PROJECT_VERSION}")
