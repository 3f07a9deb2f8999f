// Client's calls about sessions, workers and traces.

#include "tensorferry/client.h"

#include <unistd.h>

#include "python/native/bindings.h"
#include "python/native/options.h"

namespace tensorferry::python {
namespace {

// The fields of tensorferry.SessionInfo. The other rows likewise follow their Python dataclasses.
auto SessionRow(const SessionInfo& session) {
  return std::tuple(Text(session.name), session.version, session.members, session.nodes,
                    session.steps, session.failed_steps,
                    Map(session.step_latencies, &absl::ToDoubleSeconds));
}

auto WorkerRow(const WorkerInfo& worker) {
  DictOf<PathRow> links;
  for (const LinkInfo& link : worker.links) links[Text(link.peer)] = ToRow(link.path);
  return std::tuple(worker.name, Text(worker.address), worker.devices,
                    Text(std::string(worker.reachable.message())), worker.sessions, links,
                    worker.lame_duck);
}

auto WaitRow(const WaitInfo& wait) {
  return std::tuple(Text(wait.worker), Text(wait.session), Text(wait.what), Text(wait.cause),
                    absl::ToDoubleSeconds(wait.waited));
}

auto PublicationRow(const PublicationInfo& version) {
  return std::tuple(Text(version.session), Text(version.name), version.version, version.bytes,
                    version.publishers, version.missing_publishers, version.servers,
                    version.readers, version.reader_count, version.reading, version.bytes_sent,
                    absl::ToDoubleSeconds(version.age));
}

auto PoolRow(const PoolInfo& pool) {
  return std::tuple(pool.worker, Text(pool.session), Text(pool.name), pool.blocks, pool.bytes,
                    pool.leases);
}

auto LeaseRow(const LeaseInfo& lease) {
  return std::tuple(lease.worker, Text(lease.session), Text(lease.pool), lease.id, lease.blocks,
                    lease.holders, lease.claimed, absl::ToDoubleSeconds(lease.age));
}

auto UnreceivedRow(const MessageInfo& message) {
  return std::tuple(message.worker, Text(message.session), message.source, Text(message.name),
                    message.step, message.bytes, absl::ToDoubleSeconds(message.age));
}

auto OpRow(const OpInfo& op) {
  return std::tuple(op.name, op.inputs, op.outputs, op.on_host, op.on_gpu, op.workers, op.kind);
}

auto Describe(Client& client, Seconds timeout) {
  const ClusterInfo cluster = CallBlocking(timeout, client, &Client::Describe);
  return std::tuple(Map(cluster.workers, &WorkerRow), Map(cluster.sessions, &SessionRow),
                    Map(cluster.waits, &WaitRow), cluster.waiting,
                    Map(cluster.versions, &PublicationRow), Map(cluster.pools, &PoolRow),
                    Map(cluster.leases, &LeaseRow), Map(cluster.unreceived, &UnreceivedRow),
                    std::tuple(cluster.version_count, cluster.pool_count, cluster.lease_count,
                               cluster.unreceived_count, cluster.unreceived_bytes));
}

// A Trace that Python owns. It is destroyed without the GIL, because that calls every server.
struct HeldTrace {
  auto Finish() {
    const TraceInfo info = Checked(WithoutGil([&] { return trace->Finish(); }));
    return std::tuple(info.servers, info.spans, info.dropped, info.problems);
  }

  std::unique_ptr<Trace, void (*)(Trace*)> trace;
};

HeldTrace StartTrace(Client& client, const nb::bytes& path, Seconds timeout) {
  Trace trace = CallBlocking(timeout, client, &Client::StartTrace, FromBytes(path));
  return {{new Trace(std::move(trace)), [](Trace* unused) { WithoutGil([&] { delete unused; }); }}};
}

// Runs one Client::Coordinate on a thread of its own. That thread waits inside the C++ hook, from
// AwaitLameDucks until Dismiss, while the Python thread that owns this runs the user's hook.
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
  module.def("connect", [](const OptionDict& given) {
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
           [](Client& client, const std::string& name, const Graph& graph, const OptionDict& given,
              Seconds timeout) {
             return SessionRow(CallBlocking(timeout, client, &Client::CreateSessionWithGraph, name,
                                            graph, ReadSessionOptions(given)));
           })
      .def("extend_session",
           [](Client& client, const std::string& name, uint64_t version, const Graph& graph,
              const Strings& filters, Seconds timeout) {
             return SessionRow(CallBlocking(timeout, client, &Client::ExtendSessionWithGraph, name,
                                            version, graph, filters));
           })
      .def("close_session",
           [](Client& client, const std::string& name, Seconds timeout) {
             CallBlocking(timeout, client, &Client::CloseSession, name);
           })
      .def("reset",
           [](Client& client, const Strings& containers, const Strings& filters, Seconds timeout) {
             CallBlocking(timeout, client, &Client::Reset, ResetOptions{containers, filters});
           })
      .def("shutdown_worker",
           [](Client& client, const std::string& name, Seconds timeout) {
             CallBlocking(timeout, client, &Client::ShutdownWorker, name);
           })
      .def("shutdown_master",
           [](Client& client, Seconds timeout) {
             CallBlocking(timeout, client, &Client::ShutdownMaster);
           })
      .def("list_devices",
           [](Client& client, const std::string& session, Seconds timeout) {
             return CallBlocking(timeout, client, &Client::ListDevices, session);
           })
      .def("list_ops",
           [](Client& client, const std::string& session, Seconds timeout) {
             return Map(CallBlocking(timeout, client, &Client::ListOps, session), &OpRow);
           })
      .def("start_trace", &StartTrace)
      .def("describe", &Describe);
}

}  // namespace tensorferry::python
