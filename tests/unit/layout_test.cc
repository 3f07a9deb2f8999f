// Layouts, and the kernels that follow them, which run here on the host.

#include "devices/layout.h"

#include <list>
#include <numeric>

#include "dataplane/transfer/cuda_ipc_grant.h"
#include "dataplane/wire/payload.h"
#include "devices/cuda/checksum_kernel.h"
#include "devices/cuda/copy_kernel.h"
#include "tensor/elementwise.h"
#include "tests/support/data.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

struct AlignedMemory {
  template <typename T>
  T& At(uint64_t address) {
    if (address % sizeof(T) != 0) ADD_FAILURE() << "a misaligned access of " << sizeof(T);
    return *reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  void AtomicXor(uint64_t address, uint64_t bits) { At<uint64_t>(address) ^= bits; }
};

// Random tensors and lists of blocks, which together hold exactly `count` elements.
class Scattered {
 public:
  Scattered(std::mt19937& random, DType dtype, int64_t count) {
    const auto pick = [&](std::vector<int64_t> choices) {
      return choices[random() % choices.size()];
    };
    const auto element = static_cast<int64_t>(SizeOf(dtype));
    while (count > 0) {
      const int64_t width = std::min(count, pick({1, 3, 16, 100, 256, 1024, 5000}));
      const int64_t rows = std::min(count / width, pick({1, 1, 2, 7}));
      const int64_t blocks = std::min(count / width / rows, pick({1, 1, 2, 5}));
      const int64_t pitch = width + pick({0, 0, 1, 16});
      const int64_t stride = rows * pitch * element;
      Data& memory = memory_.emplace_back(Pattern(2 * blocks * stride + 16, random()));
      const bool descends = random() % 4 == 0;
      uint8_t* first =
          memory.data() + pick({0, 0, 0, 1, 8}) + (descends ? stride - pitch * element : 0);
      const TensorView view(first, dtype, {rows, width}, {descends ? -pitch : pitch, 1});
      std::vector<int64_t> numbers(2 * blocks);
      std::iota(numbers.begin(), numbers.end(), 0);
      if (random() % 3 != 0) std::ranges::shuffle(numbers, random);
      numbers.resize(blocks);
      payload.AppendBlocks(Must(StridedBytes::From(view, Access::kWrite)), stride,
                           blocks > 1 ? std::make_shared<BlockIndex>(numbers) : nullptr, nullptr);
      count -= blocks * rows * width;
    }
  }

  Data Packed() const {
    Data bytes(payload.size());
    payload.Pack(0, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  Payload payload;

 private:
  std::list<Data> memory_;
};

template <typename Run>
void ForEachLane(uint64_t count, uint64_t in_tile, Run run) {
  for (uint64_t tile = 0; tile <= count / in_tile + 1; ++tile) {
    for (uint32_t lane = 0; lane < kLanes; ++lane) run(tile, lane);
  }
}

std::vector<std::byte> Encoded(const Layout& layout) {
  std::vector<std::byte> bytes(layout.encoded_size());
  layout.Encode(bytes.data());
  return bytes;
}

TEST(LayoutKernels, CopyAnyWindowBetweenAnyLayouts) {
  std::mt19937 random(1);
  AlignedMemory memory;
  for (int round = 0; round < 200; ++round) {
    const int64_t size = std::uniform_int_distribution(1, 40'000)(random);
    const Scattered source(random, DType::kUInt8, size);
    const Scattered target(random, DType::kUInt8, size);
    const uint64_t offset = round % 2 == 0 ? 0 : random() % size;
    const uint64_t length = round % 2 == 0 ? size : 1 + random() % (size - offset);
    const Layout from =
        Layout::Decode(Encoded(source.payload.LayoutAt(0, size))).value().Window({offset, length});
    const Layout to = target.payload.LayoutAt(offset, length);
    Data expected = target.Packed();
    std::copy_n(&source.Packed()[offset], length, &expected[offset]);
    ForEachLane(length, kTileBytes, [&](uint64_t tile, uint32_t lane) {
      CopyTile({from.tables(), to.tables(), length, 0, 0}, tile, lane, memory);
    });
    ASSERT_TRUE(target.Packed() == expected) << round;
  }
}

TEST(LayoutKernels, CastAsTheHostDoes) {
  std::mt19937 random(2);
  AlignedMemory memory;
  std::vector<DType> floats = EveryDType();
  std::erase_if(floats, std::not_fn(IsCastableFloat));
  for (size_t round = 0; round < 3 * floats.size() * floats.size(); ++round) {
    const DType from_dtype = floats[round % floats.size()];
    const DType to_dtype = floats[round / floats.size() % floats.size()];
    if (from_dtype == to_dtype) continue;
    const int64_t count = std::uniform_int_distribution(1, 12'000)(random);
    const Scattered source(random, from_dtype, count);
    const Scattered target(random, to_dtype, count);
    const Layout from = source.payload.LayoutAt(0, source.payload.size());
    const Layout to = target.payload.LayoutAt(0, target.payload.size());
    const CopyArguments job{from.tables(), to.tables(), static_cast<uint64_t>(count),
                            static_cast<uint32_t>(from_dtype), static_cast<uint32_t>(to_dtype)};
    ForEachLane(count, kTileElements,
                [&](uint64_t tile, uint32_t lane) { CastTile(job, tile, lane, memory); });
    Data expected(target.payload.size());
    ComputeOnHost(CastOf(from_dtype, source.Packed().data(), to_dtype, expected.data(), count));
    ASSERT_TRUE(target.Packed() == expected) << round;
  }
}

TEST(LayoutKernels, ChecksumAsTheHostDoes) {
  std::mt19937 random(3);
  AlignedMemory memory;
  uint64_t crc = 0;
  for (int round = 0; round < 40; ++round) {
    const Scattered source(random, DType::kUInt8, std::uniform_int_distribution(1, 30'000)(random));
    const Layout layout = source.payload.LayoutAt(0, source.payload.size());
    uint64_t sum = 0;
    for (uint64_t thread = 0; thread < 10; ++thread) {
      AddChecksumTerm(
          {layout.tables(), layout.size(), layout.size(), reinterpret_cast<uint64_t>(&sum)}, thread,
          memory);
    }
    const uint64_t expected = Crc64(std::as_bytes(std::span<const uint8_t>(source.Packed())), crc);
    ASSERT_EQ(crc = ContinueCrc(crc, sum, layout.size()), expected) << round;
  }
}

// A peer's grant that passes the checks must keep a kernel within what was exported.
TEST(CudaIpcGrants, DamagedOnesAreRefusedOrStayWithinTheExport) {
  std::mt19937 random(4);
  Data exported(4096);
  const auto start = reinterpret_cast<uint64_t>(exported.data());
  Payload payload;
  payload.AppendBlocks(
      Must(StridedBytes::From({exported.data(), DType::kUInt8, {4, 8}, {16, 1}}, Access::kRead)),
      64, std::make_shared<BlockIndex>(std::vector<int64_t>{5, 63, 0}), nullptr);
  payload.Append(Must(StridedBytes::From(View(exported), Access::kRead)));
  ByteBuffer whole;
  CudaIpcGrant{0, {{0, 0, start, exported.size(), 0, 0, {}}}, payload.LayoutAt(3, 150)}.AppendTo(
      whole);
  int accepted = 0;
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string key(reinterpret_cast<const char*>(whole.bytes().data()), whole.size());
    const size_t first = key.size() - payload.LayoutAt(3, 150).encoded_size();
    char& damaged = key[first + random() % (key.size() - first)];
    damaged = static_cast<char>(damaged ^ (1 << random() % 8));
    const std::optional<CudaIpcGrant> grant = CudaIpcGrant::Parse(std::as_bytes(std::span(key)));
    const std::optional<Layout> layout =
        grant && grant->layout.size() == 150 ? grant->Relocate({0, 150}, {{}}) : std::nullopt;
    ++(layout ? accepted : refused);
    for (uint64_t at = 0; layout && at < layout->size(); ++at) {
      const LayoutRun run = layout->tables().RunAt(layout->tables().PartAt(at), at);
      ASSERT_TRUE(run.address >= start && run.address + run.length <= start + exported.size());
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_GT(refused, accepted);
}

}  // namespace
}  // namespace tensorferry
