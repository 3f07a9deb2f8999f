#pragma once

#include <list>

#include "base/system.h"
#include "control/master/worker_registry.h"

namespace tensorferry {

// Tries the ports that the registry asks about, without blocking. Not thread-safe.
class PortProbes {
 public:
  explicit PortProbes(WorkerRegistry& registry) : registry_(registry) {}

  void Tick(Instant now);

 private:
  struct Probe {
    uint64_t incarnation;
    FileDescriptor socket;
    Instant deadline;
  };

  WorkerRegistry& registry_;
  std::list<Probe> probes_;
};

}  // namespace tensorferry
