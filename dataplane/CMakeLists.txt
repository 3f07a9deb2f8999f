ferry_folder(dataplane
  envelope.cc
  frame.cc
  handshake.cc
  link.cc
  link_manager.cc
  path_choice.cc
  payload.cc
  progress_engine.cc
  receive_channel.cc
  send_channel.cc
  transports.cc
  ucx/context.cc
  ucx/factories.cc
  ucx/lane.cc
  ucx/worker.cc
  LINKS ferry_base ferry_proto UCX::UCX)
