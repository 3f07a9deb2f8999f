#include "devices/memory_pool.h"

#include "devices/host/host_device.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

// Has room for 10,000 bytes.
class SmallAllocator : public Allocator {
 public:
  explicit SmallAllocator(size_t& used) : used_(used) {}

  void* Allocate(size_t size) override {
    if (used_ + size > 10'000) return nullptr;
    used_ += size;
    return operator new(size);
  }
  void Free(void* memory, size_t size) override {
    used_ -= size;
    operator delete(memory);
  }

 private:
  size_t& used_;
};

TEST(MemoryPool, ReusesWithinItsLimitAndGivesBackUnderPressure) {
  size_t used = 0;
  auto pool = std::make_shared<MemoryPool>(std::make_unique<SmallAllocator>(used), 5000);
  const void* first = Must(pool->Allocate(2048)).get();
  EXPECT_EQ(Must(pool->Allocate(2000)).get(), first);
  EXPECT_EQ(used, 2048);
  EXPECT_OK(pool->Allocate(4096));
  EXPECT_EQ(used, 4096) << "the older block should have gone";

  MemoryOwner large = Must(pool->Allocate(8192));
  EXPECT_THAT(pool->Allocate(4096), Fails(kResourceExhausted, "4 KiB"));
  pool.reset();
  EXPECT_EQ(used, 8192);
  large.reset();
  EXPECT_EQ(used, 0);
}

TEST(HostDevice, AlignsAndRefusesTheImpossible) {
  const Device device = MakeHostDevice();
  for (int64_t count : {0, 1, 1 << 20}) {
    EXPECT_EQ(
        reinterpret_cast<uintptr_t>(Must(device.Allocate(DType::kFloat32, {count})).data()) % 64,
        0);
  }
  EXPECT_THAT(device.Allocate(DType::kUInt8, {int64_t{1} << 60}), Fails(kResourceExhausted));
}

}  // namespace
}  // namespace tensorferry
