// Changes as they are stored and sent: one zstd frame. It holds the first byte of every flip, then
// the second, and so on, and last the gaps between the positions. A gap is the sum of its bytes, of
// which all but the last are 255.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "tensor/changes.h"

namespace tensorferry {

// Empty if there are none. Fails only for want of memory.
absl::StatusOr<std::string> EncodeChanges(const Changes& changes);

// `encoded` and `count` may come unchecked from a peer. The result's positions rise, and lie below
// `volume`.
absl::StatusOr<Changes> DecodeChanges(std::string_view encoded, uint64_t count, size_t element_size,
                                      uint32_t volume);

}  // namespace tensorferry
