#include "control/master_server.h"

#include <algorithm>
#include <mutex>
#include <thread>

#include "control/roster.h"
#include "control/rpc_server.h"
#include "control/session_table.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {

class MasterServer::Impl {
 public:
  explicit Impl(const MasterSettings& settings)
      : tick_(std::min<Nanos>(settings.heartbeat_interval / 10, std::chrono::milliseconds(25))),
        roster_(settings.heartbeat_interval, settings.heartbeat_misses,
                [this](const v1::Worker& worker, bool died, const std::string& reason) {
                  sessions_.RemoveWorker(worker.incarnation(), died, reason);
                }),
        sessions_(roster_, settings.session_lease),
        server_(service_, settings.listen, settings.insecure) {}

  absl::Status Start() {
    return server_.Start([this] {
      ServeWorkers();
      ServeSessions();
      ticker_ = std::jthread([this](const std::stop_token& stop) { Tick(stop); });
    });
  }

  void Stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      roster_.Shutdown();
    }
    server_.Stop();
    ticker_.request_stop();
  }

  const RpcServer& server() const { return server_; }

 private:
  using Service = v1::MasterService::AsyncService;

  template <typename Listen, typename Handler>
  void Serve(Listen listen, Handler handler) {
    server_.Serve(service_, listen,
                  [this, handler](const auto& request, CallTimes times, const auto& reply) {
                    const std::lock_guard lock(mutex_);
                    if (stopping_) return reply(absl::UnavailableError("the master is stopping"));
                    handler(request, times, reply);
                  });
  }

  void ServeWorkers() {
    Serve(&Service::RequestRegister, std::bind_front(&Roster::Register, &roster_));
    Serve(&Service::RequestUnregister, [this](const auto& request, CallTimes, const auto& reply) {
      roster_.Unregister(request.incarnation());
      reply(v1::UnregisterResponse());
    });
    Serve(&Service::RequestHeartbeat,
          [this](const auto& request, CallTimes times, const auto& reply) {
            sessions_.ApplyLeaving(request.incarnation(), request.left());
            roster_.Heartbeat(request, times.now, reply);
          });
  }

  void ServeSessions() {
    Serve(&Service::RequestJoinSession, std::bind_front(&SessionTable::Join, &sessions_));
    Serve(&Service::RequestLeaveSession, std::bind_front(&SessionTable::Leave, &sessions_));
    Serve(&Service::RequestCreateSession, std::bind_front(&SessionTable::Create, &sessions_));
    Serve(&Service::RequestExtendSession, std::bind_front(&SessionTable::Extend, &sessions_));
    Serve(&Service::RequestCloseSession, std::bind_front(&SessionTable::Close, &sessions_));
    Serve(&Service::RequestRenewSessions,
          [this](const auto& request, CallTimes times, const auto& reply) {
            reply(sessions_.Renew(request, times.now));
          });
    Serve(&Service::RequestListDevices, [this](const auto& request, CallTimes, const auto& reply) {
      reply(sessions_.ListDevices(request));
    });
    Serve(&Service::RequestDescribeCluster,
          [this](const auto&, CallTimes, const auto& reply) { reply(sessions_.Describe()); });
  }

  void Tick(const std::stop_token& stop) {
    do {
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      sessions_.Tick(Now());
      roster_.Tick(Now());
    } while (Patience{.cancel = stop}.Pause(tick_));
  }

  const Nanos tick_;
  std::mutex mutex_;  // Guards the next three.
  bool stopping_ = false;
  Roster roster_;
  SessionTable sessions_;
  Service service_;
  RpcServer server_;
  std::jthread ticker_;
};

MasterServer::MasterServer(const MasterSettings& settings)
    : impl_(std::make_unique<Impl>(settings)) {}

MasterServer::~MasterServer() { Stop(); }

absl::Status MasterServer::Start() { return impl_->Start(); }

void MasterServer::Stop() { impl_->Stop(); }

bool MasterServer::AwaitStop(absl::Duration timeout) const {
  return impl_->server().AwaitStop(timeout);
}

const HostPort& MasterServer::address() const { return impl_->server().address(); }

}  // namespace tensorferry
