// Plays a caller of the data port that sends anything: before its handshake, as records, or as the
// batches of a stream whose worker expects two messages.

#include <fuzzer/FuzzedDataProvider.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "dataplane/backends/socket/receive_stream.h"
#include "tests/fuzz/require.h"

namespace tensorferry {
namespace {

struct Ends {
  Ends() {
    std::array<int, 2> pair{};
    FUZZ_REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair.data()) == 0);
    caller = FileDescriptor(pair[0]);
    const auto key_of = [](std::string_view identity) {
      return std::string(SocketHello::Parse(identity) ? 32 : 0, 'k');
    };
    worker = *TlsSocket::Create(FileDescriptor(pair[1]), "", key_of);
  }
  void Send(const void* data, size_t size) const { send(caller.get(), data, size, MSG_NOSIGNAL); }

  FileDescriptor caller;
  std::unique_ptr<TlsSocket> worker;
};

void FuzzHandshake(FuzzedDataProvider& input) {
  const std::string bytes = input.ConsumeRemainingBytesAsString();
  if (const auto hello = SocketHello::Parse(bytes))
    FUZZ_REQUIRE(hello->route < kMaxRoutes && hello->slot < kStreamSlots);
  const Ends ends;
  ends.Send(bytes.data(), bytes.size());
  FUZZ_REQUIRE(!ends.worker->Handshake().value_or(false));
}

void FuzzRecords(FuzzedDataProvider& input) {
  RecordSplitter splitter;
  const auto check = [](const RecordHeader& header, Bytes body) {
    FUZZ_REQUIRE(header.size == body.size() && body.size() <= kMaxRecordSize);
    return true;
  };
  for (bool goes_on = true; goes_on && input.remaining_bytes() > 0;) {
    const std::string piece = input.ConsumeRandomLengthString();
    goes_on = splitter.Feed(std::as_bytes(std::span(piece)), check);
  }
}

struct Expected : BulkReceive::Listener {
  // Short rows with gaps, or else one run. The sanitizer watches its bounds.
  explicit Expected(int64_t stride) : memory(20 * stride) {
    const TensorView view(memory.data(), {20, 10}, {stride, 1});
    destination.Append(*StridedBytes::From(view, Access::kWrite));
  }
  void OnStaged(StagedBytes /*bytes*/) override { std::abort(); }
  void OnWhole(bool /*needs_confirmation*/) override { FUZZ_REQUIRE(++times_whole == 1); }
  void OnDestinationFailed(const absl::Status& /*status*/) override { std::abort(); }

  std::vector<uint8_t> memory;
  Payload destination;
  int times_whole = 0;
};

void FuzzBatches(FuzzedDataProvider& input) {
  std::array<Expected, 2> expected = {Expected(10), Expected(16)};
  const auto table = std::make_shared<ReceiveTable>();
  for (uint32_t i = 0; i < expected.size(); ++i)
    table->Add({i}, std::make_shared<ReceivingPull>(expected[i].destination, expected[i]));
  const std::shared_ptr<EventLoop> loop = *EventLoop::Create();
  Ends ends;
  ends.worker->GoOnInClear();
  const auto stream = std::make_shared<ReceiveStream>(
      Stream::Setup{std::move(ends.worker), *loop, loop, [](auto&&...) {}}, table,
      /*sleeps=*/false);
  while (input.remaining_bytes() > 0) {
    if (input.ConsumeBool()) {
      BatchHeader header{};
      for (SegmentHeader& segment : std::span(header).first(input.ConsumeIntegralInRange(1, 8))) {
        segment = {{input.ConsumeIntegralInRange<uint32_t>(0, 2)},
                   input.ConsumeIntegral<uint8_t>(),
                   input.ConsumeIntegral<uint8_t>()};
      }
      ends.Send(&header, sizeof(header));
    }
    const std::string bytes = input.ConsumeRandomLengthString();
    ends.Send(bytes.data(), bytes.size());
    stream->OnReady(EPOLLIN);
    loop->RunOnce(/*timeout_ms=*/0);
  }
  loop->Stop();
  for (size_t i = 0; i < expected[1].memory.size(); ++i)
    FUZZ_REQUIRE(i % 16 < 10 || expected[1].memory[i] == 0);
}

}  // namespace
}  // namespace tensorferry

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tensorferry;
  FuzzedDataProvider input(data, size);
  input.PickValueInArray({FuzzHandshake, FuzzRecords, FuzzBatches})(input);
  return 0;
}
