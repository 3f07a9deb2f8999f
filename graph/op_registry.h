#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "control/placed_graph.h"
#include "tensorferry/op.h"

namespace tensorferry {

// The ops that one worker's operator gave it. It does not change.
class OpRegistry {
 public:
  struct Entry {
    v1::OpSignature signature;
    std::function<absl::Status(OpContext&)> kernel;
  };

  static absl::StatusOr<std::shared_ptr<const OpRegistry>> Load(
      std::vector<Op> ops, const std::vector<std::string>& plugins);

  // Null if there is none.
  const Entry* Find(const std::string& name) const;
  OpSignatures Signatures() const;

 private:
  absl::Status Add(Op op);

  std::map<std::string, Entry> entries_;
};

}  // namespace tensorferry
