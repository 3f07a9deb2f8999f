#pragma once

#include <list>

#include "base/system.h"
#include "control/master/worker_registry.h"

namespace tensorferry {

// Connects to the worker ports that the registry asks about, without blocking, and reports the
// outcomes. MasterCore owns it. It runs under the master's mutex.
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
