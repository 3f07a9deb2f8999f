// tensorferry._core: the C++ API with plain arguments. The Python files give it its shape.

#include "base/config/launch.h"
#include "base/exhaustion.h"
#include "base/version.h"
#include "devices/gpu.h"
#include "python/native/calls.h"
#include "python/native/client.h"
#include "python/native/events.h"
#include "python/native/graphs.h"
#include "python/native/jobs.h"
#include "python/native/ops.h"
#include "python/native/options.h"
#include "python/native/pools.h"
#include "python/native/session.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"
#include "python/native/weights.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::python {
namespace {

// Whether it stopped in time. Raises what stopped it, if that was a failure.
template <typename Server>
bool AwaitStop(const Server& server, double seconds) {
  for (absl::Duration left = absl::Seconds(seconds);; left -= kSignalCheck) {
    bool stopped = false;
    WithoutGil([&] { stopped = server.AwaitStop(std::min(left, kSignalCheck)); });
    if (stopped) Check(server.failure());
    if (stopped || left <= kSignalCheck) return stopped;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

Worker StartWorker(const nb::dict& given) {
  WorkerOptions options{.credentials = ReadCredentials(given)};
  std::string transport(NameOf(options.transport));
  Read(given, "name", options.name);
  Read(given, "master", options.master);
  Read(given, "transport", transport);
  Read(given, "timeout", options.timeout);
  Read(given, "listen", options.listen);
  Read(given, "advertise", options.advertise);
  Read(given, "data_interface", options.data_interface);
  Read(given, "ports", options.ports);
  Read(given, "metrics", options.metrics);
  Read(given, "insecure", options.insecure);
  Read(given, "eager_limit", options.eager_limit);
  Read(given, "receive_budget", options.receive_budget);
  Read(given, "allocation_limit", options.allocation_limit);
  Read(given, "watchdog", options.watchdog);
  Read(given, "wait_for_coordinator", options.shutdown.wait_for_coordinator);
  Read(given, "coordinator_timeout", options.shutdown.coordinator_timeout);
  Read(given, "drain_timeout", options.shutdown.drain_timeout);
  Read(given, "gpus", options.gpu.devices);
  Read(given, "allow_staging", options.gpu.allow_staging);
  Read(given, "rdma_devices", options.rdma.devices);
  Read(given, "rdma_rails", options.rdma.rails);
  Read(given, "rdma_gid_index", options.rdma.gid_index);
  Read(given, "rdma_service_level", options.rdma.service_level);
  Read(given, "rdma_traffic_class", options.rdma.traffic_class);
  Read(given, "plugins", options.plugins);
  Read(given, "run_tasks", options.run_tasks);
  Read(given, "data_dirs", options.data_dirs);
  options.ops = OpsOf(given["ops"]);
  options.transport = Checked(ParseTransport(transport));

  // The worker chooses its ports by the GPU that is current where it starts.
  Gpu* current = nullptr;
  WithoutGil([&] {
    if (options.gpu.devices || !DiscoverGpus().ok()) return;
    for (Gpu* gpu : *DiscoverGpus()) current = gpu->is_current() ? gpu : current;
  });
  return Checked(Interruptibly([&](const std::stop_token& cancel) {
    const auto scope = current != nullptr ? current->MakeCurrent() : GpuScope();
    options.cancel = cancel;
    return Worker::Start(options);
  }));
}

// Those of a worker's defaults, variables included, that the Python files need too.
nb::dict WorkerDefaults() {
  const WorkerOptions options;
  nb::dict defaults;
  defaults["master"] = Text(options.master);
  defaults["timeout"] = absl::ToDoubleSeconds(options.timeout);
  defaults["metrics"] = Text(options.metrics);
  defaults["insecure"] = options.insecure;
  defaults["gpus"] = options.gpu.devices;
  return defaults;
}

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

void BindWorker(nb::module_& module) {
  module.def("worker_defaults", &WorkerDefaults);
  module.def("start_worker", &StartWorker);
  nb::class_<RegisteredMemory>(module, "Registration");  // NOLINT(bugprone-unused-raii)
  nb::class_<Worker>(module, "Worker")
      .def_prop_ro("name", &Worker::name)
      .def_prop_ro("address", &Worker::address)
      .def_prop_ro("metrics_address", &Worker::metrics_address)
      .def("join",
           [](Worker& worker, const std::string& session,
              const std::map<std::string, int>& wait_for, const nb::dict& given, Seconds timeout) {
             const SessionOptions create = ReadSessionOptions(given);
             return Checked(Interruptibly([&](const std::stop_token& cancel) {
               return worker.Join(session, {wait_for, Timeout(timeout), create, cancel});
             }));
           })
      .def("register",
           [](Worker& worker, const HeldView& held) {
             absl::StatusOr<RegisteredMemory> registered;
             WithoutGil([&] { registered = worker.Register(held.view); });
             return Checked(std::move(registered));
           })
      .def("shutdown", &Worker::Shutdown)
      .def("wait", &AwaitStop<Worker>)
      .def("stop", [](Worker& worker) { WithoutGil([&] { worker.Stop(); }); });
}

void BindMaster(nb::module_& module) {
  module.def("start_master", [](const nb::dict& given) {
    MasterOptions options{.credentials = ReadCredentials(given)};
    Read(given, "listen", options.listen);
    Read(given, "insecure", options.insecure);
    Read(given, "heartbeat_interval", options.heartbeat_interval);
    Read(given, "heartbeat_misses", options.heartbeat_misses);
    Read(given, "session_lease", options.session_lease);
    Read(given, "max_sessions", options.max_sessions);
    Read(given, "metrics", options.metrics);
    Read(given, "state_dir", options.state_dir);
    Read(given, "watchdog", options.watchdog);
    return Checked(Interruptibly([&](const std::stop_token&) { return Master::Start(options); }));
  });
  nb::class_<Master>(module, "Master")
      .def_prop_ro("address", &Master::address)
      .def_prop_ro("metrics_address", &Master::metrics_address)
      .def("wait", &AwaitStop<Master>)
      .def("stop", [](Master& master) { WithoutGil([&] { master.Stop(); }); });
}

void BindLaunch(nb::module_& module) {
  module.def("read_launch", [] { return Checked(Launch::Read()); });
  nb::class_<Launch>(module, "Launch")
      .def_prop_ro("rank", &Launch::rank)
      .def_prop_ro("local_rank", &Launch::local_rank)
      .def_prop_ro("world_size", &Launch::world_size)
      .def("place_master", [](const Launch& launch, const nb::dict& given, bool insecure) {
        const Credentials credentials = ReadCredentials(given);
        absl::StatusOr<Launch::OwnMaster> placed;
        WithoutGil([&] { placed = launch.PlaceMaster(credentials, insecure); });
        const Launch::OwnMaster master = Checked(std::move(placed));
        return nb::make_tuple(master.address, master.listen);
      });
}

}  // namespace
}  // namespace tensorferry::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tensorferry::python;
  nb::set_leak_warnings(false);  // A daemon thread may hold objects to the end.
  module.attr("VERSION") = tensorferry::Version();
  module.def("set_error_types", &SetErrorTypes);
  nb::register_exception_translator(TranslateExhaustion);
  BindEvents(module);
  BindTensors(module);
  BindTransfer(module);
  BindSession(module);
  BindPools(module);
  BindWeights(module);
  BindGraphs(module);
  BindOps(module);
  BindWorker(module);
  BindMaster(module);
  BindLaunch(module);
  BindClient(module);
  BindJobs(module);
}
