#include "python/native/client.h"

#include <unistd.h>

#include "python/native/options.h"
#include "python/native/session.h"
#include "tensorferry/client.h"

namespace tensorferry::python {
namespace {

using Strings = std::vector<std::string>;

nb::tuple ToTuple(const SessionInfo& session) {
  nb::list latencies;
  for (absl::Duration each : session.step_latencies) latencies.append(absl::ToDoubleSeconds(each));
  return nb::make_tuple(Text(session.name), session.version, session.members, session.nodes,
                        session.steps, session.failed_steps, latencies);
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
                                  links, worker.lame_duck));
  }
  for (const SessionInfo& session : cluster.sessions) sessions.append(ToTuple(session));
  nb::list waits;
  for (const WaitInfo& wait : cluster.waits) {
    waits.append(nb::make_tuple(Text(wait.worker), Text(wait.session), Text(wait.what),
                                Text(wait.cause), absl::ToDoubleSeconds(wait.waited)));
  }
  return nb::make_tuple(workers, sessions, waits, cluster.waiting);
}

nb::list ListOps(Client& client, const std::string& session, Seconds timeout) {
  nb::list rows;
  for (const OpInfo& op : Checked(CallMaster(
           timeout, [&](const CallOptions& call) { return client.ListOps(session, call); }))) {
    rows.append(
        nb::make_tuple(op.name, op.inputs, op.outputs, op.on_host, op.on_gpu, op.workers, op.kind));
  }
  return rows;
}

// Dropping a trace calls every server once more.
struct HeldTrace {
  nb::tuple Finish() {
    absl::StatusOr<TraceInfo> outcome;
    WithoutGil([&] { outcome = trace->Finish(); });
    const TraceInfo info = Checked(std::move(outcome));
    return nb::make_tuple(info.servers, info.spans, info.dropped, info.problems);
  }

  std::unique_ptr<Trace, void (*)(Trace*)> trace;
};

HeldTrace StartTrace(Client& client, const nb::bytes& path, Seconds timeout) {
  const std::string name(path.c_str(), path.size());
  Trace trace = Checked(
      CallMaster(timeout, [&](const CallOptions& call) { return client.StartTrace(name, call); }));
  return {{new Trace(std::move(trace)), [](Trace* unused) { WithoutGil([&] { delete unused; }); }}};
}

// One Client::Coordinate, on a thread of its own. It stands still where the hook would run, so that
// Python can run its own in between.
class Coordination {
 public:
  Coordination(Client& client, Seconds timeout)
      : outcome_(std::async(std::launch::async, [this, &client, timeout] {
          bool hooked = false;
          absl::Status status = client.Coordinate(
              [&](const Strings& names) {
                hooked = true;
                lame_ducks_.set_value(names);
                return verdict_.get_future().get();
              },
              {Timeout(timeout), cancel_.get_token()});
          if (!hooked) lame_ducks_.set_value(status);
          return status;
        })) {}
  ~Coordination() {
    // A child that the hook forked has no such thread.
    if (forked()) std::ignore = new (std::nothrow) std::future<absl::Status>(std::move(outcome_));
    if (!outcome_.valid()) return;
    verdict_.set_value(absl::CancelledError("the hook failed"));
    cancel_.request_stop();
    outcome_.wait();
  }
  Coordination(const Coordination&) = delete;
  Coordination& operator=(const Coordination&) = delete;

  Strings AwaitLameDucks() { return Checked(Await(lame_ducks_.get_future())); }
  void Dismiss() {
    if (forked()) return;
    verdict_.set_value(absl::OkStatus());
    Check(Await(std::move(outcome_)));
  }

 private:
  bool forked() const { return getpid() != process_; }

  template <typename T>
  T Await(std::future<T> result) {
    return Interruptibly([&](const std::stop_token& interrupt) {
      const std::stop_callback pass_on(interrupt, [this] { cancel_.request_stop(); });
      return result.get();
    });
  }

  const pid_t process_ = getpid();
  std::stop_source cancel_;
  std::promise<absl::StatusOr<Strings>> lame_ducks_;
  std::promise<absl::Status> verdict_;
  std::future<absl::Status> outcome_;
};

}  // namespace

void BindClient(nb::module_& module) {
  module.def("connect", [](const nb::dict& given) {
    ClientOptions options{.credentials = ReadCredentials(given)};
    Read(given, "master", options.master);
    Read(given, "timeout", options.timeout);
    Read(given, "insecure", options.insecure);
    return Checked(Client::Connect(options));
  });
  nb::class_<Coordination>(module, "Coordination")
      .def(nb::init<Client&, Seconds>(), nb::arg(), nb::arg().none(), nb::keep_alive<1, 2>())
      .def("await_lame_ducks", &Coordination::AwaitLameDucks)
      .def("dismiss", &Coordination::Dismiss);
  nb::class_<HeldTrace>(module, "Trace").def("finish", &HeldTrace::Finish);
  nb::class_<Client>(module, "Client")
      .def("create_session",
           [](Client& client, const std::string& name, const Graph& graph, const nb::dict& given,
              Seconds timeout) {
             const SessionOptions options = ReadSessionOptions(given);
             return ToTuple(Checked(CallMaster(timeout, [&](const CallOptions& call) {
               return client.CreateSessionWithGraph(name, graph, options, call);
             })));
           })
      .def("extend_session",
           [](Client& client, const std::string& name, uint64_t version, const Graph& graph,
              const Strings& filters, Seconds timeout) {
             return ToTuple(Checked(CallMaster(timeout, [&](const CallOptions& call) {
               return client.ExtendSessionWithGraph(name, version, graph, filters, call);
             })));
           })
      .def("close_session",
           [](Client& client, const std::string& name, Seconds timeout) {
             Check(CallMaster(timeout, [&](const CallOptions& call) {
               return client.CloseSession(name, call);
             }));
           })
      .def("reset",
           [](Client& client, const Strings& containers, const Strings& filters, Seconds timeout) {
             Check(CallMaster(timeout, [&](const CallOptions& call) {
               return client.Reset({containers, filters}, call);
             }));
           })
      .def("shutdown_worker",
           [](Client& client, const std::string& name, Seconds timeout) {
             Check(CallMaster(timeout, [&](const CallOptions& call) {
               return client.ShutdownWorker(name, call);
             }));
           })
      .def("shutdown_master",
           [](Client& client, Seconds timeout) {
             Check(CallMaster(
                 timeout, [&](const CallOptions& call) { return client.ShutdownMaster(call); }));
           })
      .def("list_devices",
           [](Client& client, const std::string& session, Seconds timeout) {
             return Checked(CallMaster(timeout, [&](const CallOptions& call) {
               return client.ListDevices(session, call);
             }));
           })
      .def("start_trace", &StartTrace)
      .def("list_ops", &ListOps)
      .def("describe", &Describe);
}

}  // namespace tensorferry::python
