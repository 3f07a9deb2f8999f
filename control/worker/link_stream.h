#pragma once

#include <deque>
#include <memory>
#include <optional>

#include <grpcpp/grpcpp.h>

#include "base/duplex.h"
#include "base/mutex.h"
#include "control/rpc/rpc_server.h"
#include "proto/services.grpc.pb.h"

namespace tensorferry {

// Either end of a WorkerService.Link call. Any thread may write or close, and callbacks run on the
// RpcServer's thread. Its pending operations share ownership, so it lives until gRPC is done.
class LinkStream : public Duplex<v1::LinkSignal>, public std::enable_shared_from_this<LinkStream> {
 public:
  // The stream's operations complete on `server`'s thread.
  static std::shared_ptr<LinkStream> Dial(RpcServer& server, const std::string& address);
  // Hands each incoming call to `accept`, until the server stops.
  static void Listen(RpcServer& server, v1::WorkerService::AsyncService& service,
                     const std::function<void(std::shared_ptr<LinkStream>)>& accept);

  void Start(std::function<void(v1::LinkSignal)> on_message,
             std::function<void(absl::Status)> on_end) override;
  void Write(v1::LinkSignal message) override;
  void Close(const absl::Status& reason) override;

 protected:
  explicit LinkStream(RpcServer& server) : server_(server) {}

  RpcServer& server() const { return server_; }
  // A tag that calls `next` and keeps this stream alive until then.
  void* Then(void (LinkStream::*next)(bool ok));
  void OnOpened(bool ok);
  void OnFinished(bool ok);

  // What the two ends do differently. Open ends in OnOpened, and Finish in OnFinished.
  virtual void Open() = 0;
  virtual void StartRead(v1::LinkSignal* message, void* tag) = 0;
  virtual void StartWrite(const v1::LinkSignal& message, void* tag) = 0;
  virtual void Interrupt() = 0;
  virtual void Finish(const absl::Status& reason) = 0;
  virtual absl::Status outcome() const = 0;

 private:
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End() ABSL_LOCKS_EXCLUDED(mutex_);

  RpcServer& server_;
  std::function<void(v1::LinkSignal)> on_message_;
  std::function<void(absl::Status)> on_end_;
  v1::LinkSignal incoming_;

  Mutex mutex_;
  std::deque<v1::LinkSignal> outgoing_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> closing_ ABSL_GUARDED_BY(mutex_);
  bool opened_ ABSL_GUARDED_BY(mutex_) = false;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool finishing_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry
