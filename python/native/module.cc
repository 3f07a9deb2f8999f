// tensorferry._core: the C++ API with plain arguments. The Python files give it its shape.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "devices/gpu.h"
#include "python/native/calls.h"
#include "python/native/events.h"
#include "python/native/session.h"
#include "python/native/tensors.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::python {
namespace {

using Strings = std::vector<std::string>;
using Seconds = std::optional<double>;
// Filters, isolated, fail-fast and lease.
using SessionTuple = std::tuple<Strings, bool, bool, Seconds>;

SessionOptions FromTuple(const SessionTuple& options) {
  const auto& [filters, isolated, fail_fast, lease] = options;
  return {filters, isolated, fail_fast, Timeout(lease)};
}

nb::tuple ToTuple(const SessionInfo& session) {
  return nb::make_tuple(Text(session.name), session.version, session.members);
}

template <typename T>
void Read(const nb::dict& options, const char* name, T& target) {
  if (!options.contains(name) || options[name].is_none()) return;
  if (nb::try_cast(options[name], target)) return;
  throw nb::type_error(nb::str("{} cannot be {!r}").format(name, options[name]).c_str());
}

Worker StartWorker(const nb::dict& given) {
  WorkerOptions options;
  std::string transport;
  double timeout = 0;
  Read(given, "name", options.name);
  Read(given, "master", options.master);
  Read(given, "transport", transport);
  Read(given, "timeout", timeout);
  Read(given, "listen", options.listen);
  Read(given, "advertise", options.advertise);
  Read(given, "data_interface", options.data_interface);
  Read(given, "insecure", options.insecure);
  Read(given, "eager_limit", options.eager_limit);
  Read(given, "receive_budget", options.receive_budget);
  Read(given, "gpus", options.gpu.devices);
  Read(given, "allow_staging", options.gpu.allow_staging);
  Read(given, "rdma_devices", options.rdma.devices);
  Read(given, "rdma_rails", options.rdma.rails);
  Read(given, "rdma_gid_index", options.rdma.gid_index);
  Read(given, "rdma_service_level", options.rdma.service_level);
  Read(given, "rdma_traffic_class", options.rdma.traffic_class);
  options.transport = Checked(ParseTransport(transport));
  options.timeout = absl::Seconds(timeout);

  // The worker chooses its ports by the GPU that is current where it starts.
  Gpu* current = nullptr;
  WithoutGil([&] {
    if (options.gpu.devices || !DiscoverGpus().ok()) return;
    for (Gpu* gpu : *DiscoverGpus()) current = gpu->is_current() ? gpu : current;
  });
  return Checked(Interruptibly([&](const std::stop_token& cancel) {
    const auto scope = current != nullptr ? current->MakeCurrent() : std::shared_ptr<void>();
    options.cancel = cancel;
    return Worker::Start(options);
  }));
}

void BindWorker(nb::module_& module) {
  module.def("start_worker", &StartWorker);
  nb::class_<RegisteredMemory>(module, "Registration");  // NOLINT(bugprone-unused-raii)
  nb::class_<Worker>(module, "Worker")
      .def_prop_ro("name", &Worker::name)
      .def_prop_ro("address", &Worker::address)
      .def(
          "join",
          [](Worker& worker, const std::string& session, const std::map<std::string, int>& wait_for,
             const SessionTuple& create, Seconds timeout) {
            return Checked(Interruptibly([&](const std::stop_token& cancel) {
              return worker.Join(session, {wait_for, Timeout(timeout), FromTuple(create), cancel});
            }));
          })
      .def("register",
           [](Worker& worker, const HeldView& held) {
             absl::StatusOr<RegisteredMemory> registered;
             WithoutGil([&] { registered = worker.Register(held.view); });
             return Checked(std::move(registered));
           })
      .def("stop", [](Worker& worker) { WithoutGil([&] { worker.Stop(); }); });
}

void BindMaster(nb::module_& module) {
  module.def("start_master", [](const std::string& listen, bool insecure, double heartbeat_interval,
                                int heartbeat_misses, double session_lease) {
    return Checked(Interruptibly([&](const std::stop_token&) {
      return Master::Start({listen, insecure, absl::Seconds(heartbeat_interval), heartbeat_misses,
                            absl::Seconds(session_lease)});
    }));
  });
  nb::class_<Master>(module, "Master")
      .def_prop_ro("address", &Master::address)
      .def("stop", [](Master& master) { WithoutGil([&] { master.Stop(); }); });
}

template <typename Call>
auto CallMaster(Seconds timeout, Call call) {
  return Interruptibly([&](const std::stop_token& cancel) {
    return call(CallOptions{Timeout(timeout), cancel});
  });
}

nb::tuple Describe(Client& client, Seconds timeout) {
  const ClusterInfo cluster =
      Checked(CallMaster(timeout, [&](const CallOptions& call) { return client.Describe(call); }));
  nb::list workers;
  nb::list sessions;
  for (const WorkerInfo& worker : cluster.workers) {
    nb::dict links;
    for (const LinkInfo& link : worker.links) links[Text(link.peer)] = python::ToTuple(link.path);
    workers.append(nb::make_tuple(worker.name, Text(worker.address), worker.devices,
                                  Text(std::string(worker.reachable.message())), worker.sessions,
                                  links));
  }
  for (const SessionInfo& session : cluster.sessions) sessions.append(ToTuple(session));
  return nb::make_tuple(workers, sessions);
}

void BindClient(nb::module_& module) {
  module.def("connect", [](const std::string& master, double timeout) {
    return Checked(Client::Connect({master, absl::Seconds(timeout)}));
  });
  nb::class_<Client>(module, "Client")
      .def("create_session",
           [](Client& client, const std::string& name, const SessionTuple& options,
              Seconds timeout) {
             return ToTuple(Checked(CallMaster(timeout, [&](const CallOptions& call) {
               return client.CreateSession(name, FromTuple(options), call);
             })));
           })
      .def("extend_session",
           [](Client& client, const std::string& name, uint64_t version, const Strings& filters,
              Seconds timeout) {
             return ToTuple(Checked(CallMaster(timeout, [&](const CallOptions& call) {
               return client.ExtendSession(name, version, filters, call);
             })));
           })
      .def("close_session",
           [](Client& client, const std::string& name, Seconds timeout) {
             Check(CallMaster(timeout, [&](const CallOptions& call) {
               return client.CloseSession(name, call);
             }));
           })
      .def("list_devices",
           [](Client& client, const std::string& session, Seconds timeout) {
             return Checked(CallMaster(timeout, [&](const CallOptions& call) {
               return client.ListDevices(session, call);
             }));
           })
      .def("describe", &Describe);
}

}  // namespace
}  // namespace tensorferry::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tensorferry::python;
  nb::set_leak_warnings(false);  // A daemon thread may hold objects to the end.
  module.attr("VERSION") = TENSORFERRY_VERSION;
  module.attr("DEFAULT_PORT") = tensorferry::kDefaultMasterPort;
  module.def("set_error_types", &SetErrorTypes);
  BindEvents(module);
  BindTensors(module);
  BindSession(module);
  BindWorker(module);
  BindMaster(module);
  BindClient(module);
}
