# Everything that scripts/run and scripts/test need, without root.
name: tensorferry
channels:
  - conda-forge
  - nodefaults
dependencies:
  - ccache
  - cli11
  - cmake
  - cxx-compiler
  - gmock
  - gtest
  - grpcio
  - libabseil
  - libevent
  - libgrpc
  - libprotobuf
  - liblzma-devel
  - libsqlite
  - ml_dtypes
  - nanobind
  - ninja
  - nlohmann_json
  - numpy
  - openmpi
  - openssl
  - pip
  - pkg-config
  - prometheus-cpp
  - pytest
  - python
  - pytorch-cpu
  - rdma-core
  - safetensors
  - transformers
  - ucx
