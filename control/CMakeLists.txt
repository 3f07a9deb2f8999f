ferry_folder(control
  lease_keeper.cc
  link_stream.cc
  master_client.cc
  master_server.cc
  registration.cc
  roster.cc
  rpc.cc
  rpc_server.cc
  session_config.cc
  session_table.cc
  worker_server.cc
  LINKS ferry_base ferry_services)
