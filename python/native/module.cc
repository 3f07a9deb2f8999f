// tensorferry._core: the C++ API with plain, positional arguments. The Python package wraps it in
// the API that users see.

#include "base/exhaustion.h"
#include "base/system.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"

namespace tensorferry::python {
namespace {

// Blocking calls run on threads of their own, and std::async throws if it cannot start one.
void TranslateExhaustion(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::resource_unavailable_try_again) throw;
      Check(ExhaustionError(EAGAIN));
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
}

}  // namespace
}  // namespace tensorferry::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tensorferry::python;
  nb::set_leak_warnings(false);  // A daemon thread may hold objects to the end.
  module.attr("VERSION") = tensorferry::Version();
  module.def("set_error_types", &SetErrorTypes);
  nb::register_exception_translator(TranslateExhaustion);
  UseTorchAllocator();
  BindEvents(module);
  BindArguments(module);
  BindTensors(module);
  BindViewer(module);
  BindResults(module);
  BindTransfer(module);
  BindSession(module);
  BindMessages(module);
  BindPools(module);
  BindWeights(module);
  BindGraphs(module);
  BindOps(module);
  BindServers(module);
  BindClient(module);
  BindJobs(module);
}
