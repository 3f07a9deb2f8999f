#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dataplane/engine/gpu_wait.h"
#include "runtime/broadcast/piece_server.h"
#include "runtime/broadcast/prefix_checksum.h"
#include "runtime/broadcast/relay_chain.h"
#include "runtime/rendezvous/send_operation.h"
#include "runtime/session/session_port.h"

namespace tensorferry {

// The root's end of a broadcast. Each receiver gets an ordinary send, which keeps its order on the
// key and ends when the receiver holds the message. Only the bytes of a large one go another way:
// see Relay. It runs under the engine lock and keeps itself alive until done.
class Broadcasting : public Completion, public std::enable_shared_from_this<Broadcasting> {
 public:
  Broadcasting(const std::shared_ptr<ProgressEngine>& engine, Key&& key, const std::string& meta);

  // Before Begin: what each receiver's send is copied from.
  SendOperation& message() { return message_; }

  // `receivers` are workers' names. After an error nothing has been sent.
  absl::Status Begin(Rendezvous& rendezvous, std::vector<std::string> receivers,
                     absl::Duration timeout) REQUIRES_ENGINE;
  // In place of Begin.
  void Refuse(const absl::Status& status, const std::string& session);
  void Interrupt(const absl::Status& status, const absl::Status& for_peer) override REQUIRES_ENGINE;

  // For RelayTable. The root's copy has this id, and the receivers' have the next ones.
  uint64_t relay_id() const { return relay_id_; }
  void OnFind(ServedCall& call) REQUIRES_ENGINE;
  void OnRead(ServedCall& call) REQUIRES_ENGINE { pieces_.Serve(call); }

 private:
  void FormChainIfDue() REQUIRES_ENGINE;
  void AnswerWithSource(ServedCall& call, size_t receiver) REQUIRES_ENGINE;
  void AnswerWhole(ServedCall& call, size_t receiver) REQUIRES_ENGINE;
  void AnswerHeld() REQUIRES_ENGINE;
  bool has_ended(size_t receiver) const {
    return sends_[receiver] == nullptr || sends_[receiver]->done();
  }
  void OnSendEnded(size_t receiver) REQUIRES_ENGINE;
  absl::Status Outcome() const REQUIRES_ENGINE;

  const uint64_t relay_id_;
  SendOperation message_;
  std::shared_ptr<SessionPort> port_;
  std::vector<std::string> receivers_;
  std::vector<std::shared_ptr<SendOperation>> sends_;  // Null once ended.
  std::vector<absl::Status> outcomes_;
  size_t unfinished_ = 0;
  RelayChain chain_{0};
  PieceServer pieces_{message_.payload};
  PrefixChecksum checksum_;
  GpuWait stream_wait_;
  ProgressEngine::Timer gathering_;
  bool has_chain_ = false;
  // Questions that wait for the chain or the checksum, by receiver.
  std::multimap<size_t, std::shared_ptr<ServedCall>> held_;
};

// The workers that BroadcastOptions::to stands for, each once. `others` are the other members.
absl::StatusOr<std::vector<std::string>> ChooseReceivers(const std::vector<std::string>& to,
                                                         const std::vector<std::string>& others);

}  // namespace tensorferry
