ferry_folder(devices
  device_manager.cc
  host/host_device.cc
  memory_pool.cc
  resource_manager.cc
  LINKS ferry_base)
