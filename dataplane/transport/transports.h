#pragma once

#include <memory>
#include <string>
#include <vector>

#include "dataplane/transport/backend.h"

namespace tensorferry {

// The back ends that one worker can use, and why it cannot use the others. Its LinkManager owns it.
// The list never changes, so any thread may read it.
class Transports {
 public:
  struct Entry : RegisteredBackend {
    absl::StatusOr<std::unique_ptr<TransportBackend>> backend;
  };

  // Fails unless a back end of the kind `wanted` opens, or for kAuto any. Of each kind it takes the
  // first, or the one that the variable TENSORFERRY_BACKEND names. Falling back to another could
  // give up encryption.
  static absl::StatusOr<Transports> Open(
      ProgressEngine& engine, Transport wanted, const BackendOptions& options,
      std::span<const RegisteredBackend> backends = RegisteredBackends());

  // Fastest first.
  const std::vector<Entry>& entries() const { return entries_; }
  // Registers the range with every back end.
  absl::StatusOr<MemoryRegistration> Register(MutableBytes range, Gpu* gpu) const;
  // Fills in what a peer must know to choose one.
  void Describe(v1::LinkHello& hello) const;
  // Brings what Describe has filled in up to date.
  void Refresh(v1::LinkHello& hello) const;
  void BeginStopping() const REQUIRES_ENGINE;
  bool idle() const REQUIRES_ENGINE;
  void Stop() const;

 private:
  std::vector<Entry> entries_;
  std::string why_no_gpu_;
  bool has_gpu_ = false;
};

}  // namespace tensorferry
