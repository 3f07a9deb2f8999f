// Starting and stopping workers and masters, and reading a launcher's variables.

#include "base/config/launch.h"
#include "devices/gpu.h"
#include "python/native/bindings.h"
#include "python/native/options.h"
#include "python/native/tensors.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::python {
namespace {

// Whether it stopped in time. Raises what stopped it, if that was a failure.
template <typename Server>
bool AwaitStop(const Server& server, double seconds) {
  const bool stopped =
      WaitInSlices(seconds, [&](absl::Duration slice) { return server.AwaitStop(slice); });
  if (stopped) Check(server.failure());
  return stopped;
}

Worker StartWorker(const OptionDict& given) {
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
  Read(given, "encrypt", options.encrypt);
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
  Read(given, "rdma_bind_progress", options.rdma.bind_progress);
  Read(given, "plugins", options.plugins);
  Read(given, "run_tasks", options.run_tasks);
  Read(given, "data_dirs", options.data_dirs);
  options.ops = OpsOf(given["ops"]);
  options.transport = Checked(ParseTransport(transport));

  // The worker picks the RDMA ports nearest to the current GPU, so the thread that starts it needs
  // the same current GPU as this one.
  Gpu* current = nullptr;
  WithoutGil([&] {
    if (options.gpu.devices || !DiscoverGpus().ok()) return;
    for (Gpu* gpu : *DiscoverGpus()) current = gpu->is_current() ? gpu : current;
  });
  return Checked(Interruptibly([&](const std::stop_token& cancel) {
    options.cancel = cancel;
    if (current == nullptr) return Worker::Start(options);
    const auto scope = current->MakeCurrent();
    return Worker::Start(options);
  }));
}

// The worker's defaults that the Python package also needs, with TENSORFERRY_* variables applied.
OptionDict WorkerDefaults() {
  const WorkerOptions options;
  OptionDict defaults;
  defaults["master"] = Text(options.master);
  defaults["timeout"] = absl::ToDoubleSeconds(options.timeout);
  defaults["metrics"] = Text(options.metrics);
  defaults["insecure"] = options.insecure;
  defaults["gpus"] = options.gpu.devices;
  return defaults;
}

void BindWorker(nb::module_& module) {
  module.def("worker_defaults", &WorkerDefaults);
  module.def("start_worker", &StartWorker);
  nb::class_<RegisteredMemory>(module, "Registration");  // NOLINT(bugprone-unused-raii)
  nb::class_<Worker>(module, "Worker")
      .def_prop_ro("name", &Worker::name)
      .def_prop_ro("address", &Worker::address)
      .def_prop_ro("metrics_address", &Worker::metrics_address)
      .def(
          "join",
          [](Worker& worker, const std::string& session, const std::map<std::string, int>& wait_for,
             const OptionDict& given, Seconds timeout) {
            const SessionOptions create = ReadSessionOptions(given);
            return Checked(Interruptibly([&](const std::stop_token& cancel) {
              return worker.Join(session, {wait_for, Timeout(timeout), create, cancel});
            }));
          })
      .def("empty",
           [](Worker& worker, uint8_t dtype, const IntTuple& shape) {
             const Dims dims = DimsOf(shape);
             return Checked(WithoutGil([&] { return worker.Empty(DType{dtype}, dims); }));
           })
      .def("register",
           [](Worker& worker, const HeldView& held) {
             return Checked(WithoutGil([&] { return worker.Register(held.view); }));
           })
      .def("shutdown", &Worker::Shutdown)
      .def("wait", &AwaitStop<Worker>)
      .def("stop", [](Worker& worker) { WithoutGil([&] { worker.Stop(); }); });
}

void BindMaster(nb::module_& module) {
  module.def("start_master", [](const OptionDict& given) {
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
      .def("place_master", [](const Launch& launch, const OptionDict& given, bool insecure) {
        const Credentials credentials = ReadCredentials(given);
        const Launch::OwnMaster master =
            Checked(WithoutGil([&] { return launch.PlaceMaster(credentials, insecure); }));
        return std::tuple(master.address, master.listen);
      });
}

}  // namespace

void BindServers(nb::module_& module) {
  BindWorker(module);
  BindMaster(module);
  BindLaunch(module);
}

}  // namespace tensorferry::python
