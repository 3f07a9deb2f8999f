// Plays a peer that sends anything, to a link that has messages under way in both directions.

#include <fuzzer/FuzzedDataProvider.h>

#include "tests/fuzz/require.h"
#include "tests/support/link_end.h"

namespace tensorferry {
namespace {

Bytes AsBytes(const std::string& text) { return std::as_bytes(std::span(text)); }

void PlayPeer(FuzzedDataProvider& input, Link& link) {
  ByteBuffer packet;
  const auto small = [&] { return input.ConsumeIntegralInRange<uint32_t>(0, 3); };
  switch (small()) {
    case 0:
      return link.OnPacket(AsBytes(input.ConsumeRandomLengthString()));
    case 1: {
      const auto type = static_cast<FrameType>(input.ConsumeIntegralInRange<uint8_t>(0, 21));
      const std::string body = input.ConsumeRandomLengthString();
      FrameWriter frame(packet, type, small());
      packet.Append(AsBytes(body));
      break;
    }
    case 2: {
      FrameWriter frame(packet, FrameType::kMessage, 0);
      TestMessage(input.ConsumeIntegral<uint8_t>(), 0).envelope.Write(frame.Put(Form::kAnnounced));
      break;
    }
    default:
      const ChunkHeader header{small(), small(), small(), input.ConsumeIntegral<uint8_t>(),
                               small()};
      return link.OnChunk(header, AsBytes(input.ConsumeRandomLengthString()));
  }
  link.OnPacket(packet.bytes());
}

}  // namespace
}  // namespace tensorferry

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tensorferry;
  static ProgressEngine engine;
  engine.Stop();
  FuzzedDataProvider input(data, size);
  LinkEnd end(engine);
  end.Do([&] {
    ByteBuffer opening;
    FrameWriter(opening, FrameType::kOpen, 0).Put(ChannelRoute());
    end.link->OnPacket(opening.bytes());
    for (size_t length : {4, 300, 0, 40, 300, 300, 300}) end.Send(length);
  });
  while (input.remaining_bytes() > 0 && !end.link->failed()) {
    end.Do([&] { PlayPeer(input, *end.link); });
    end.Do([&] {
      for (Reception& reception : end.receptions) reception.Pull();
      end.connection->Release();
    });
  }
  end.Close();
  for (const TestMessage& message : end.sent) FUZZ_REQUIRE(message.outcomes == 1);
  return 0;
}
