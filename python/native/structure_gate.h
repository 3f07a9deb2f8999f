#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "python/native/types.h"
#include "tensorferry/publication.h"

namespace tensorferry::python {

std::vector<nb::bytes> ToBytesList(const std::vector<std::string>& strings);

// Holds one fetch back until a Python thread has checked the version's structures, since the
// library's threads never take the GIL. Copies share it.
class StructureGate {
 public:
  StructureGate();

  // For the fetch's options, and for when its future is done.
  StructureCheck AsCheck() const;
  std::function<void()> AsCloser() const;

  // Waits for the structures. Nothing if the fetch has ended without them.
  std::optional<std::vector<nb::bytes>> Take() const;
  void Decide(absl::Status verdict) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

void BindStructureGate(nb::module_& module);

}  // namespace tensorferry::python
