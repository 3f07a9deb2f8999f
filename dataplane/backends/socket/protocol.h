// What travels on the socket back end's connections.
//
// A link has one or more routes, each between an interface at one end and one at the other. A route
// has one socket for records, and some for streams, which each carry large messages one way.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "dataplane/transport/connection.h"
#include "dataplane/wire/splitter.h"

namespace tensorferry {

inline constexpr size_t kMaxRoutes = 16;
// In each direction on a route, slot 0 is the stream that the engine's poller drives, and the
// others belong to the pool's threads.
inline constexpr int kMaxPoolStreams = 8;
inline constexpr size_t kStreamSlots = kMaxPoolStreams + 1;

template <typename T>
Bytes BytesOfValue(const T& value) {
  static_assert(std::has_unique_object_representations_v<T>);
  return std::as_bytes(std::span(&value, 1));
}

// What a new socket is for. It is the identity of the TLS handshake's key, so the handshake proves
// that it comes from the link's other end.
struct SocketHello {
  enum class Purpose : uint8_t { kRecords, kDiallerSends, kAnswererSends };

  // Nothing if a field is out of range.
  static std::optional<SocketHello> Parse(std::string_view text);
  std::string ToText() const;

  uint64_t link = 0;
  uint64_t epoch = 0;  // Rises each time that the route is dialled anew.
  Purpose purpose = Purpose::kRecords;
  uint8_t route = 0;
  uint8_t routes = 1;
  uint8_t slot = 0;
  uint32_t encrypts_streams = 0;
};

// Records.

enum class RecordType : uint32_t {
  kPacket,
  kChunk,       // ChunkHeader, data
  kOpenStream,  // RouteNotice: dial a stream on which the answering end sends
  kRouteDown,   // RouteNotice
  kAck,         // Has no number of its own: `number` counts the records that have arrived.
};

struct RecordHeader {
  uint32_t size;
  RecordType type;
  uint64_t number;
};

struct RouteNotice {
  uint64_t epoch = 0;
  uint32_t route = 0;
  uint32_t slot = 0;
};

inline constexpr size_t kMaxPacketSize = 64 << 10;
inline constexpr size_t kMaxRecordSize = kMaxPacketSize + sizeof(ChunkHeader);
using RecordSplitter = Splitter<RecordHeader, kMaxRecordSize>;

// Streams. The sender writes batches: a BatchHeader, and then its segments' bytes. The receiver
// answers with a uint64_t, the number of batches that it has read so far.

struct SegmentHeader {
  PullId pull;
  uint64_t offset = 0;
  uint32_t size = 0;  // 0 ends the batch.
  uint32_t needs_confirmation = 0;
};

inline constexpr size_t kMaxSegmentsInBatch = 8;
inline constexpr uint32_t kMaxSegmentSize = 4 << 20;
using BatchHeader = std::array<SegmentHeader, kMaxSegmentsInBatch>;

}  // namespace tensorferry
