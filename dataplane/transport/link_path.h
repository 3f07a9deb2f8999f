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

// How tensors' bytes travel on one link: which readers it has, and which slower ways it has fallen
// back to. The Link owns it. Used under the engine lock.
class LinkPath {
 public:
  LinkPath(ProgressEngine& engine, std::string peer, bool allow_staging)
      : engine_(engine), peer_(std::move(peer)), allow_staging_(allow_staging) {}

  // For each of the link's connections. Either reader may be null. `exporter` comes with
  // `cuda_ipc`.
  void Open(Path path, RemoteReader* transport, RemoteReader* cuda_ipc, CudaIpcExporter* exporter)
      REQUIRES_ENGINE;
  void Close() { readers_ = {}; }

  // What users are told.
  const Path& report() const { return path_; }
  Meters::OfTransport& meters() REQUIRES_ENGINE { return engine_.meters().of(path_.transport); }

  // Null if the link has no such reader.
  RemoteReader* reader(ReadMechanism mechanism) const {
    return readers_[static_cast<size_t>(mechanism)];
  }
  CudaIpcExporter* exporter() const { return exporter_; }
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
  Path path_;
  std::array<RemoteReader*, std::size(kReadMechanisms)> readers_ = {};
  CudaIpcExporter* exporter_ = nullptr;
  bool noted_copying_ = false;
};

}  // namespace tensorferry
