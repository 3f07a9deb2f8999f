#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "control/sessions/placed_graph.h"
#include "tensorferry/op.h"

namespace tensorferry {

// A worker's user-defined ops, from its options and its plug-ins. It is immutable, so any thread
// may read it, and shared with the running ops, which may outlive the worker.
class OpRegistry {
 public:
  struct Entry {
    v1::OpSignature signature;
    Op op;
  };

  static absl::StatusOr<std::shared_ptr<const OpRegistry>> Load(
      std::vector<Op> ops, const std::vector<std::string>& plugins);

  // Null if there is none.
  const Entry* Find(const std::string& name, v1::OpSignature::Kind kind) const;
  bool HasSourcesOrSinks() const;
  OpSignatures Signatures() const;

 private:
  absl::Status Add(Op op);

  std::map<std::string, Entry> entries_;
};

// Turns an exception from a user's op into an error.
template <typename Function, typename Context>
absl::Status CallUsersCode(const Function& function, Context& context) try {
  return function(context);
} catch (const std::exception& error) {
  return Error(absl::StatusCode::kUnknown, "it threw: ", error.what());
} catch (...) {
  return absl::UnknownError("it threw");
}

}  // namespace tensorferry
