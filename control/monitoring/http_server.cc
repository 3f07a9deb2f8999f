#include "control/monitoring/http_server.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <csignal>
#include <list>
#include <thread>

#include "base/exhaustion.h"
#include "base/net/admission.h"
#include "base/net/child_sockets.h"
#include "base/status.h"

namespace tensorferry {
namespace {

constexpr int kMaxHttpRequestSize = 16 << 10;
constexpr int kIdleSeconds = 10;
constexpr timeval kPauseWhenFull = {0, 1000};
// libevent ends the process if it cannot open its own.
constexpr int kDescriptorsToStart = 8;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

class EventServer : public HttpServer {
 public:
  EventServer(FileDescriptor socket, Pages pages)
      : socket_(std::move(socket)), pages_(std::move(pages)) {}

  ~EventServer() override {
    if (!thread_.joinable()) return;
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  // Returns false if libevent lacks memory or descriptors.
  bool Prepare() {
    if (base_ == nullptr || !stop_.valid()) return false;
    const auto end_loop = [](int, int16_t, void* base) {
      event_base_loopbreak(static_cast<event_base*>(base));
    };
    on_stop_.reset(event_new(base_.get(), stop_.get(), EV_READ, end_loop, base_.get()));
    http_.reset(evhttp_new(base_.get()));
    if (on_stop_ == nullptr || http_ == nullptr || event_add(on_stop_.get(), nullptr) != 0)
      return false;
    const auto resume = [](int, int16_t, void* self) {
      evconnlistener_enable(static_cast<EventServer*>(self)->listener_);
    };
    on_resume_.reset(evtimer_new(base_.get(), resume, this));
    if (on_resume_ == nullptr) return false;
    listener_ =
        evconnlistener_new(base_.get(), nullptr, nullptr, LEV_OPT_CLOSE_ON_EXEC, 0, socket_.get());
    if (listener_ == nullptr || evhttp_bind_listener(http_.get(), listener_) == nullptr)
      return false;
    // Out of descriptors, it would spin and fill the log.
    evconnlistener_set_error_cb(listener_, [](evconnlistener*, void*) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    });
    evhttp_set_allowed_methods(http_.get(), EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(http_.get(), kMaxHttpRequestSize);
    evhttp_set_max_body_size(http_.get(), kMaxHttpRequestSize);
    evhttp_set_timeout(http_.get(), kIdleSeconds);
    const auto answer = [](evhttp_request* request, void* self) {
      static_cast<const EventServer*>(self)->Answer(request);
    };
    evhttp_set_gencb(http_.get(), answer, this);
    const auto connect = [](event_base*, void* self) {
      return static_cast<EventServer*>(self)->AddConnection();
    };
    evhttp_set_bevcb(http_.get(), connect, this);
    return true;
  }

  absl::Status Start() {
    return StartThread(thread_, "ferry-metrics", [this](auto&) { Run(); });
  }

  int port() const override { return BoundPort(socket_); }

 private:
  void Run() {
    // A scraper that hangs up must not end the host program.
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    while (event_base_loop(base_.get(), EVLOOP_ONCE) == 0 && !event_base_got_break(base_.get()))
      CloseFinished();
  }

  void CloseFinished() {
    connections_.remove_if([](const Owned<bufferevent>& connection) {
      bufferevent_event_cb on_event = nullptr;
      bufferevent_getcb(connection.get(), nullptr, nullptr, &on_event, nullptr);
      return on_event == nullptr;  // libevent has let go of it.
    });
  }

  // The oldest connection gives way, so that idle ones cannot take the process's descriptors.
  bufferevent* AddConnection() {
    CloseFinished();
    if (connections_.size() >= MaxUnadmittedConnections()) {
      shutdown(bufferevent_getfd(connections_.front().get()), SHUT_RDWR);
      connections_.pop_front();
      // Otherwise libevent would accept every waiting connection before it closed that one.
      evconnlistener_disable(listener_);
      evtimer_add(on_resume_.get(), &kPauseWhenFull);
    }
    // Our reference keeps its events alive, so its descriptor must stay open as long.
    bufferevent* connection = bufferevent_socket_new(base_.get(), -1, BEV_OPT_CLOSE_ON_FREE);
    if (connection == nullptr) return nullptr;
    bufferevent_incref(connection);
    connections_.emplace_back(connection, [](bufferevent* held) { bufferevent_decref(held); });
    return connection;
  }

  Page Find(const char* path) const {
    const auto found = pages_.find(path != nullptr ? path : "");
    if (found != pages_.end()) return found->second();
    Page missing{.body = "The pages here are:\n", .status = HTTP_NOTFOUND};
    for (const auto& [name, make] : pages_) absl::StrAppend(&missing.body, name, "\n");
    return missing;
  }

  void Answer(evhttp_request* request) const {
    const Page page = Find(evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request)));
    evkeyvalq* headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", page.type);
    // Otherwise a browser might take a name in a label for markup.
    evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD) {
      evbuffer_add(evhttp_request_get_output_buffer(request), page.body.data(), page.body.size());
    }
    evhttp_send_reply(request, page.status, nullptr, nullptr);
  }

  const FileDescriptor socket_;
  const Pages pages_;
  const FileDescriptor stop_{eventfd(0, EFD_CLOEXEC)};
  const Owned<event_base> base_{event_base_new(), event_base_free};
  Owned<event> on_stop_{nullptr, event_free};
  Owned<event> on_resume_{nullptr, event_free};
  std::list<Owned<bufferevent>> connections_;  // Oldest first.
  Owned<evhttp> http_{nullptr, evhttp_free};
  evconnlistener* listener_ = nullptr;  // http_ owns it.
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const HostPort& address,
                                                              Pages pages) {
  FERRY_RETURN_IF_ERROR(CheckRoomForDescriptors(kDescriptorsToStart));
  FERRY_ASSIGN_OR_RETURN(FileDescriptor socket, Listen(address));
  CloseInChildren(socket.get());
  auto server = std::make_unique<EventServer>(std::move(socket), std::move(pages));
  if (!server->Prepare()) return ErrnoError("cannot serve HTTP on " + address.ToString());
  FERRY_RETURN_IF_ERROR(server->Start());
  return server;
}

}  // namespace tensorferry
