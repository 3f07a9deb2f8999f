#include "base/device_name.h"

#include "base/text.h"
#include "tests/fuzz/require.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace tensorferry;
  const absl::StatusOr<DeviceName> name = DeviceName::Parse({data, size});
  if (!name.ok()) {
    FUZZ_REQUIRE(absl::IsInvalidArgument(name.status()) && IsUtf8(Std(name.status().message())));
    return 0;
  }
  const absl::StatusOr<DeviceName> again = DeviceName::Parse(name->ToString());
  FUZZ_REQUIRE(again.ok() && *again == *name && again->Matches(*name));
  if (const absl::StatusOr<WorkerName> worker = name->worker(); worker.ok()) {
    FUZZ_REQUIRE(WorkerName::Parse(worker->ToString()).value_or(WorkerName()) == *worker);
  }
  return 0;
}
