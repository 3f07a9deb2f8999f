// Every back end, fastest first: its name, its kind of Transport, and its BackendFactory.
FERRY_BACKEND("ucx-shm", kShm, kUcxShmFactory)
FERRY_BACKEND("ucx-rdma", kRdma, kUcxRdmaFactory)
FERRY_BACKEND("ucx-tcp", kTcp, kUcxTcpFactory)
