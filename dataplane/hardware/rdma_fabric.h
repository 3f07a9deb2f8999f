// Which network an RDMA port is on, going by the GID and partition that UCX will take for it.
#pragma once

#include <filesystem>
#include <optional>

#include "dataplane/hardware/rdma_ports.h"

namespace tensorferry {

class FabricReader {
 public:
  // The arguments are those of ListRdmaPorts.
  FabricReader(std::filesystem::path root, std::optional<int> gid_index);

  // Fills in the port's fabric, or its obstacle, from its `folder` in sysfs.
  void Read(const std::filesystem::path& folder, RdmaPort& port) const;

 private:
  void ReadInfiniBand(const std::filesystem::path& folder, RdmaPort& port) const;
  void ReadRoce(const std::filesystem::path& folder, RdmaPort& port) const;

  const std::filesystem::path root_;
  const std::optional<int> gid_index_;
  const std::optional<int> partition_;
};

}  // namespace tensorferry
