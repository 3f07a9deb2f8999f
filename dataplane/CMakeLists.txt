ferry_folder(dataplane
  envelope.cc
  frame.cc
  handshake.cc
  link.cc
  link_manager.cc
  path_choice.cc
  payload.cc
  payload_pins.cc
  progress_engine.cc
  rdma/mtu.cc
  rdma/ports.cc
  receive_channel.cc
  send_channel.cc
  transports.cc
  ucx/context.cc
  ucx/environment.cc
  ucx/factories.cc
  ucx/features.cc
  ucx/lane.cc
  ucx/pinner.cc
  ucx/rdma_factory.cc
  ucx/rdma_lane.cc
  ucx/tcp_socket.cc
  ucx/worker.cc
  LINKS ferry_base ferry_proto UCX::UCX ${CMAKE_DL_LIBS})
target_include_directories(ferry_dataplane SYSTEM PRIVATE ${VERBS_INCLUDE_DIR})
