#include "runtime/broadcast/piece_server.h"

namespace tensorferry {

absl::Status NotRelaying() { return absl::AbortedError("it no longer serves that broadcast"); }

void PieceServer::Serve(ServedCall& call) {
  if (closed_) return call.Fail(NotRelaying());
  const v1::ReadRelay& read = call.request().read_relay();
  if (read.length() > message_.size() || read.offset() > message_.size() - read.length())
    return call.Fail(absl::DataLossError("the piece is not in the message"));
  calls_.Add(call);
  const uint64_t end = read.offset() + read.length();
  if (end <= available_) return Answer(call);
  waiting_.emplace(end, call.shared_from_this());
}

void PieceServer::SetAvailable(uint64_t size) {
  available_ = size;
  while (!waiting_.empty() && waiting_.begin()->first <= size)
    Answer(*waiting_.extract(waiting_.begin()).mapped());
}

void PieceServer::Answer(ServedCall& call) {
  const v1::ReadRelay& read = call.request().read_relay();
  call.Answer({}, message_.Range({read.offset(), read.length()}));
}

void PieceServer::Close(ProgressEngine::Closure then) {
  closed_ = true;
  waiting_.clear();
  calls_.FailAll(NotRelaying());
  calls_.WhenEmpty(std::move(then));
}

}  // namespace tensorferry
