#pragma once

#include <list>

#include "base/system.h"
#include "control/master/worker_registry.h"

namespace tensorferry {

// Tries the ports that the roster asks about, without blocking. Not thread-safe.
class PortProbes {
 public:
  explicit PortProbes(Roster& roster) : roster_(roster) {}

  void Tick(Instant now);

 private:
  struct Probe {
    uint64_t incarnation;
    FileDescriptor socket;
    Instant deadline;
  };

  Roster& roster_;
  std::list<Probe> probes_;
};

}  // namespace tensorferry
