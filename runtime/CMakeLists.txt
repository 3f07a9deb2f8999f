ferry_folder(runtime
  match_table.cc
  membership.cc
  operation.cc
  receive_operation.cc
  rendezvous.cc
  rendezvous_manager.cc
  send_operation.cc
  session_manager.cc
  LINKS ferry_control ferry_dataplane ferry_devices)
