#include "python/native/structure_gate.h"

#include <condition_variable>

#include "base/mutex.h"
#include "python/native/calls.h"

namespace tensorferry::python {

struct StructureGate::State {
  Mutex mutex;
  std::condition_variable_any changed;
  bool arrived ABSL_GUARDED_BY(mutex) = false;
  bool closed ABSL_GUARDED_BY(mutex) = false;
  std::vector<std::string> structures ABSL_GUARDED_BY(mutex);
  std::optional<absl::Status> verdict ABSL_GUARDED_BY(mutex);
};

std::vector<nb::bytes> ToBytesList(const std::vector<std::string>& strings) {
  std::vector<nb::bytes> list;
  list.reserve(strings.size());
  for (const std::string& each : strings) list.push_back(ToBytes(each));
  return list;
}

StructureGate::StructureGate() : state_(std::make_shared<State>()) {}

StructureCheck StructureGate::AsCheck() const {
  return
      [shared = state_](const std::vector<std::string>& structures, const std::stop_token& cancel) {
        State& state = *shared;
        const MutexLock lock(state.mutex);
        state.structures = structures;
        state.arrived = true;
        state.changed.notify_all();
        state.changed.wait(state.mutex, cancel, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state.mutex) {
          return state.verdict.has_value();
        });
        return state.verdict.value_or(absl::CancelledError());
      };
}

std::function<void()> StructureGate::AsCloser() const {
  return [state = state_] {
    const MutexLock lock(state->mutex);
    state->closed = true;
    state->changed.notify_all();
  };
}

std::optional<std::vector<nb::bytes>> StructureGate::Take() const {
  State& state = *state_;
  const auto taken = WithoutGil([&]() -> std::optional<std::vector<std::string>> {
    const MutexLock lock(state.mutex);
    state.changed.wait(state.mutex, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state.mutex) {
      return state.arrived || state.closed;
    });
    if (state.closed) return std::nullopt;
    return std::move(state.structures);
  });
  if (!taken) return std::nullopt;
  return ToBytesList(*taken);
}

void StructureGate::Decide(absl::Status verdict) const {
  const MutexLock lock(state_->mutex);
  state_->verdict = std::move(verdict);
  state_->changed.notify_all();
}

void BindStructureGate(nb::module_& module) {
  nb::class_<StructureGate>(module, "StructureGate")
      .def(nb::init<>())
      .def("take", &StructureGate::Take)
      .def("accept", [](const StructureGate& gate) { gate.Decide(absl::OkStatus()); })
      .def("refuse", [](const StructureGate& gate, bool is_missing, const nb::bytes& message) {
        gate.Decide({is_missing ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
                     FromBytes(message)});
      });
}

}  // namespace tensorferry::python
