// Every back end, fastest first: its name, its kind of Transport, and its BackendFactory. The
// first of each kind is the default.
FERRY_BACKEND("ucx-shm", kShm, kUcxShmFactory)
FERRY_BACKEND("ucx-rdma", kRdma, kUcxRdmaFactory)
FERRY_BACKEND("socket", kTcp, kSocketFactory)
FERRY_BACKEND("ucx-tcp", kTcp, kUcxTcpFactory)
