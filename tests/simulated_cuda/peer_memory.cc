// Stands in for nvidia_peermem when the driver is preloaded: an RDMA card that is given a device
// address gets the pages behind it, and keeps those whatever happens to the address.

#include <dlfcn.h>

#include <cerrno>

#include <infiniband/verbs.h>

#include "tests/simulated_cuda/state.h"

using namespace tensorferry::simulated;

#undef ibv_reg_mr

extern "C" __attribute__((visibility("default"))) ibv_mr* ibv_reg_mr_iova2(
    ibv_pd* domain, void* address, size_t size, uint64_t card_address, unsigned access) {
  static const auto real = reinterpret_cast<decltype(&ibv_reg_mr_iova2)>(
      dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_iova2"));
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  if (const auto lock = LockForQuery();
      Find(start) != nullptr && Find(start)->kind != Allocation::kPinned) {
    if (controls().refuses_registration || Find(start)->kind != Allocation::kDevice) {
      return errno = EFAULT, nullptr;
    }
    ++controls().registrations;
    CountTowardsFreeze(size);  // The driver does not see the card's own writes.
    address = Contents(start, 1);
  }
  return real(domain, address, size, card_address, access);
}

extern "C" __attribute__((visibility("default"))) ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address,
                                                                     size_t size, int access) {
  return ibv_reg_mr_iova2(domain, address, size, reinterpret_cast<uint64_t>(address), access);
}
