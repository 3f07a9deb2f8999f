#include "control/worker/link_stream.h"

#include <stop_token>

#include "control/rpc/rpc_target.h"

namespace tensorferry {
namespace {

absl::Status Closed() { return absl::UnavailableError("its connection closed"); }

class ClientStream : public LinkStream {
 public:
  ClientStream(RpcServer& server, const std::string& address)
      : LinkStream(server), target_(address, server.trust()) {
    server.trust().Sign(context_);
  }

 private:
  // Open runs under the engine lock, so it must not wait for a name.
  void Open() override {
    if (target_.is_fixed()) return StartCall();
    void* tag = server().Then([this, self = shared_from_this()](bool) { StartCall(); });
    lookup_.emplace(target_.Refresh(), WaitLimit{.cancel = interrupted_.get_token()},
                    server().queue(), tag);
  }
  void StartCall() {
    channel_ = target_.Channel();
    if (!channel_.ok()) {
      OnOpened(false);
      return OnFinished(false);
    }
    stub_ = v1::WorkerService::NewStub(channel_->channel);
    stream_ = stub_->PrepareAsyncLink(&context_, server().queue());
    stream_->StartCall(Then(&ClientStream::OnOpened));
  }
  void StartRead(v1::LinkSignal* message, void* tag) override { stream_->Read(message, tag); }
  void StartWrite(const v1::LinkSignal& message, void* tag) override {
    stream_->Write(message, tag);
  }
  void Interrupt() override {
    interrupted_.request_stop();
    context_.TryCancel();
  }
  void Finish(const absl::Status& /*reason*/) override {
    if (stream_ != nullptr) stream_->Finish(&status_, Then(&ClientStream::OnFinished));
  }
  absl::Status outcome() const override {
    if (!channel_.ok()) return absl::UnavailableError(channel_.status().message());
    if (CameFromServer(status_)) return FromGrpc(status_);
    return status_.ok() ? Closed() : absl::UnavailableError(channel_->Explain(status_).message());
  }

  RpcTarget target_;
  std::stop_source interrupted_;
  std::optional<LookupAlarm> lookup_;
  absl::StatusOr<RpcChannel> channel_;
  std::unique_ptr<v1::WorkerService::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::LinkSignal, v1::LinkSignal>> stream_;
  grpc::Status status_;
};

class ServerStream : public LinkStream {
 public:
  explicit ServerStream(RpcServer& server) : LinkStream(server) {}

  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<v1::LinkSignal, v1::LinkSignal> stream{&context};

 private:
  void Open() override { OnOpened(true); }
  void StartRead(v1::LinkSignal* message, void* tag) override { stream.Read(message, tag); }
  void StartWrite(const v1::LinkSignal& message, void* tag) override { stream.Write(message, tag); }
  void Interrupt() override {}  // Finishing ends the read.
  void Finish(const absl::Status& reason) override {
    stream.Finish(ToGrpc(reason), Then(&ServerStream::OnFinished));
  }
  absl::Status outcome() const override { return Closed(); }
};

}  // namespace

std::shared_ptr<LinkStream> LinkStream::Dial(RpcServer& server, const std::string& address) {
  return std::make_shared<ClientStream>(server, address);
}

void LinkStream::Listen(RpcServer& server, v1::WorkerService::AsyncService& service,
                        const std::function<void(std::shared_ptr<LinkStream>)>& accept) {
  auto next = std::make_shared<ServerStream>(server);
  service.RequestLink(&next->context, &next->stream, server.queue(), server.queue(),
                      server.Then([&server, &service, accept, next](bool ok) {
                        if (!ok) return;
                        Listen(server, service, accept);
                        const absl::Status status = server.Admit(next->context);
                        if (status.ok()) return accept(next);
                        next->stream.Finish(ToGrpc(status), server.Then([next](bool) {}));
                      }));
}

void* LinkStream::Then(void (LinkStream::*next)(bool)) {
  return server_.Then([self = shared_from_this(), next](bool ok) { ((*self).*next)(ok); });
}

void LinkStream::Start(std::function<void(v1::LinkSignal)> on_message,
                       std::function<void(absl::Status)> on_end) {
  on_message_ = std::move(on_message);
  on_end_ = std::move(on_end);
  Open();
}

void LinkStream::Write(v1::LinkSignal message) {
  const MutexLock lock(mutex_);
  if (closing_) return;
  outgoing_.push_back(std::move(message));
  Advance();
}

void LinkStream::Close(const absl::Status& reason) {
  const MutexLock lock(mutex_);
  if (closing_) return;
  closing_ = reason;
  Interrupt();
  Advance();
}

void LinkStream::Advance() {
  if (!opened_ || writing_ || finishing_) return;
  if (!outgoing_.empty()) {
    writing_ = true;
    StartWrite(outgoing_.front(), Then(&LinkStream::OnWritten));
  } else if (closing_) {
    finishing_ = true;
    Finish(*closing_);
  }
}

void LinkStream::OnOpened(bool ok) {
  const MutexLock lock(mutex_);
  opened_ = true;
  reading_ = ok;
  if (ok) {
    StartRead(&incoming_, Then(&LinkStream::OnRead));
  } else {
    outgoing_.clear();
    closing_ = closing_.value_or(Closed());
  }
  Advance();
}

void LinkStream::OnRead(bool ok) {
  if (ok) on_message_(std::move(incoming_));
  MutexLock lock(mutex_);
  if (ok && !closing_) return StartRead(&incoming_, Then(&LinkStream::OnRead));
  reading_ = false;
  closing_ = closing_.value_or(Closed());
  Advance();
  if (!finished_) return;
  lock.Unlock();
  End();
}

void LinkStream::OnWritten(bool ok) {
  const MutexLock lock(mutex_);
  writing_ = false;
  ok ? outgoing_.pop_front() : outgoing_.clear();
  Advance();
}

void LinkStream::OnFinished(bool /*ok*/) {
  MutexLock lock(mutex_);
  finished_ = true;
  if (reading_) return;
  lock.Unlock();
  End();
}

void LinkStream::End() {
  on_message_ = nullptr;
  std::exchange(on_end_, nullptr)(outcome());
}

}  // namespace tensorferry
