#pragma once

#include <array>
#include <optional>
#include <string>

#include "absl/status/status.h"

#include "dataplane/engine/progress_engine.h"
#include "dataplane/transport/remote_memory.h"
#include "tensorferry/path.h"

namespace tensorferry {

class CudaIpcExporter;
class MappedExporter;

// How tensors' bytes travel on one link: which readers it has, and which slower ways it has fallen
// back to. The Link owns it. Used under the engine lock.
class LinkPath {
 public:
  using Readers = std::array<RemoteReader*, std::size(kReadMechanisms)>;  // Any may be null.

  LinkPath(ProgressEngine& engine, std::string peer, bool allow_staging,
           CudaIpcExporter& ipc_exporter, MappedExporter& mapped_exporter)
      : engine_(engine),
        peer_(std::move(peer)),
        allow_staging_(allow_staging),
        ipc_exporter_(ipc_exporter),
        mapped_exporter_(mapped_exporter) {}

  // For each of the link's connections.
  void Open(Path path, const Readers& readers) REQUIRES_ENGINE;
  void Close() { readers_ = {}; }

  // What users are told.
  const Path& report() const { return path_; }
  Meters::OfTransport& meters() REQUIRES_ENGINE { return engine_.meters().of(path_.transport); }

  // Null if the link has no such reader.
  RemoteReader* reader(ReadMechanism mechanism) const {
    return readers_[static_cast<size_t>(mechanism)];
  }
  CudaIpcExporter& ipc_exporter() const { return ipc_exporter_; }
  MappedExporter& mapped_exporter() const { return mapped_exporter_; }
  // The reader that reaches GPU memory; nothing if that is staged.
  std::optional<ReadMechanism> gpu_mechanism() const;

  bool allows_staging() const { return allow_staging_; }
  // An error if GPU memory is staged, and may not be.
  absl::Status CheckMayStage() const;
  // Records that GPU memory is staged through the host from now on.
  void NoteStaging(const absl::Status& cause) REQUIRES_ENGINE;
  // Records that memory which should have been read in place is being copied.
  void NoteCopying(const absl::Status& cause) REQUIRES_ENGINE;

 private:
  ProgressEngine& engine_;
  const std::string peer_;
  const bool allow_staging_;
  CudaIpcExporter& ipc_exporter_;
  MappedExporter& mapped_exporter_;
  Path path_;
  Readers readers_ = {};
  bool noted_copying_ = false;
};

}  // namespace tensorferry
