#pragma once

#include <memory>
#include <optional>

#include "dataplane/backends/socket/protocol.h"
#include "dataplane/backends/socket/receive_table.h"
#include "dataplane/backends/socket/run_list.h"
#include "dataplane/backends/socket/stream.h"

namespace tensorferry {

// Reads batches from one socket into the destinations in a ReceiveTable, and acknowledges them.
class ReceiveStream final : public Stream {
 public:
  // `sleeps` says that its loop has a thread, which should wake seldom and then read much.
  ReceiveStream(Setup setup, std::shared_ptr<ReceiveTable> table, bool sleeps);

 private:
  absl::StatusOr<bool> TakeTurn(bool readable) override;
  void OnEnd() override;
  SegmentHeader& segment() { return header_[next_segment_]; }
  std::shared_ptr<ReceivingPull>& pull() { return pulls_[next_segment_]; }
  // Each returns how many bytes it has read. The last three need the pull's gate.
  absl::StatusOr<size_t> ReadHeader();
  absl::StatusOr<size_t> ReadSegments();
  absl::StatusOr<size_t> ReadToHost();
  // It goes on into the batch's later segments. Nothing if the kernel cannot write that memory
  // well.
  std::optional<absl::StatusOr<size_t>> ReadInPlace();
  absl::StatusOr<size_t> ReadToStaging();
  absl::StatusOr<Bytes> ReadToScratch(uint64_t most);
  absl::Status BeginBatch();
  void EndSegment();
  void AcknowledgeAfterEngine();
  void SetWakeUpSize();

  const std::shared_ptr<ReceiveTable> table_;
  const bool sleeps_;
  bool turn_is_over_ = false;  // Only what TLS has read ahead is still taken.
  int wake_up_size_ = 1;

  BatchHeader header_;  // Its segments are cut down to what is left of them.
  size_t header_size_ = 0;
  size_t next_segment_ = 0;
  size_t segments_ = 0;
  uint64_t segment_begin_ = 0;
  // Null for a segment that is to be dropped.
  std::array<std::shared_ptr<ReceivingPull>, kMaxSegmentsInBatch> pulls_;
  std::optional<StagedBytes> staging_;
  RunList runs_;
  ByteBuffer scratch_;

  uint64_t batches_ = 0;
  uint64_t may_acknowledge_ = 0;
  uint64_t acknowledged_ = 0;
  bool batch_was_staged_ = false;
};

}  // namespace tensorferry
