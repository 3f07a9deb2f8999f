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
  - libabseil
  - libgrpc
  - libprotobuf
  - ninja
  - nlohmann_json
  - numpy
  - pkg-config
  - pytest
  - python
  - rdma-core
  - safetensors
  - ucx
