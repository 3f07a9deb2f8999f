// Ops that tests steer, and small tensors for graphs.
#pragma once

#include <atomic>
#include <vector>

#include "tensorferry/tensorferry.h"
#include "tests/support/matchers.h"

namespace tensorferry {

using Ints = std::vector<int64_t>;

inline TensorView View(const Ints& values) { return {values.data(), {std::ssize(values)}}; }

inline Ints IntsOf(const Tensor& tensor) {
  return {tensor.data<int64_t>(), tensor.data<int64_t>() + tensor.view().element_count()};
}

inline Ints FirstOf(const absl::StatusOr<Fetches>& fetches) { return IntsOf(Must(fetches).at(0)); }

// Passes its input on once `before` has returned OK.
inline Op Relay(const std::string& name, const std::function<absl::Status(OpContext&)>& before) {
  return {name, {"T"}, {"T"}, [before](OpContext& context) {
            FERRY_RETURN_IF_ERROR(before(context));
            return context.CopyOutput(0, context.inputs()[0].view(), nullptr);
          }};
}

// Holds steps at its op until it is opened, or they are aborted.
struct Gate {
  Op op(const std::string& name = "gate") {
    return Relay(name, [this](OpContext& context) {
      ++entered;
      EXPECT_TRUE(Eventually([&] { return open || context.cancelled().stop_requested(); }));
      if (context.cancelled().stop_requested()) ++cancelled;
      return absl::OkStatus();
    });
  }
  void AwaitEntries(int count) const {
    ASSERT_TRUE(Eventually([&] { return entered >= count; }));
  }

  std::atomic<bool> open = false;
  std::atomic<int> entered = 0;
  std::atomic<int> cancelled = 0;
};

}  // namespace tensorferry
