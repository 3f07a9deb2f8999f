// Pools of blocks: the owner's side and its peers'.

#include "python/native/bindings.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

using Index = std::optional<nb::bytes>;
using Ranges = std::vector<std::tuple<int, int64_t, int64_t>>;

// These two keep Python's views alive. `views` comes first, so that it is destroyed last.
struct HeldPool {
  nb::object views;
  Pool pool;
};

struct HeldTransfer {
  nb::object views;
  PreparedTransfer prepared;
};

std::vector<int64_t> NumbersOf(const nb::bytes& index) {
  const auto* first = static_cast<const int64_t*>(index.data());
  const size_t count = index.size() / sizeof(int64_t);
  return {first, first + count};
}

Blocks MakeBlocks(std::string ticket, const Index& index, const Index& local_index,
                  const Ranges& ranges) {
  Blocks blocks{std::move(ticket)};
  if (index) blocks.index = NumbersOf(*index);
  if (local_index) blocks.local_index = NumbersOf(*local_index);
  for (const auto& [dim, start, stop] : ranges) blocks.slices.push_back({dim, start, stop});
  return blocks;
}

BlockOptions MakeOptions(bool release, std::string notice, const nb::bytes& meta, Seconds timeout,
                         uintptr_t stream) {
  return {release, std::move(notice), FromBytes(meta), Timeout(timeout), Stream(stream)};
}

template <auto kMethod>
Transfer CallWithTicket(const RemotePool& pool, const std::string& ticket, Seconds timeout) {
  return {nb::object(), (pool.*kMethod)(ticket, Timeout(timeout))};
}

auto DescribeLayers(const RemotePool& pool) {
  return Map(pool.layers(), [](const RemotePool::Layer& layer) {
    return std::tuple(Text(layer.name), Text(NameOf(layer.dtype)), TupleOf(layer.shape));
  });
}

}  // namespace

void BindPools(nb::module_& module) {
  module.def("expose", [](Session& session, std::string_view name, const ViewDict& views,
                          int block_dim, bool writable, bool require_lease, uintptr_t stream) {
    const TensorGroup layers = GroupOf(views);
    const ExposeOptions options{block_dim, writable, require_lease, Stream(stream)};
    return HeldPool{views,
                    Checked(WithoutGil([&] { return session.Expose(name, layers, options); }))};
  });
  module.def("make_ticket", [](double ttl) { return Checked(MakeTicket(absl::Seconds(ttl))); });
  nb::class_<HeldPool>(module, "Pool")
      .def("lease",
           [](HeldPool& held, const nb::bytes& index, double ttl, int readers, uintptr_t stream,
              std::string ticket) {
             return Checked(held.pool.Lease(NumbersOf(index), {absl::Seconds(ttl), readers,
                                                               Stream(stream), std::move(ticket)}));
           })
      .def("begin_closing",
           [](HeldPool& held) { return Transfer(nb::find(held), held.pool.CloseAsync()); })
      .def("close", [](HeldPool& held) {
        WithoutGil([&] { held.pool.Close(); });
        held.views.reset();
      });
  nb::class_<BlockLease>(module, "Lease")
      .def_prop_ro("ticket", &BlockLease::ticket)
      .def("revoke", &BlockLease::Revoke)
      .def("returned", [](const BlockLease& lease) {
        return Transfer(nb::object(), lease.Returned(), [](const auto& done, nb::handle) {
          return nb::cast(static_cast<int>(Checked(done.Wait())));
        });
      });

  module.def("open", [](Session& session, const std::string& name, const std::string& owner,
                        Seconds timeout) {
    return Transfer(nb::object(), session.OpenAsync(name, owner, Timeout(timeout)),
                    [](const auto& done, nb::handle) { return nb::cast(Checked(done.Wait())); });
  });
  nb::class_<Blocks>(module, "Blocks").def(nb::new_(&MakeBlocks));
  nb::class_<BlockOptions>(module, "BlockOptions").def(nb::new_(&MakeOptions));
  nb::class_<RemotePool>(module, "RemotePool")
      .def_prop_ro("block_dim", &RemotePool::block_dim)
      .def("layers", &DescribeLayers)
      .def("claim", &CallWithTicket<&RemotePool::ClaimAsync>)
      .def("release", &CallWithTicket<&RemotePool::ReleaseAsync>)
      .def("move",
           [](const RemotePool& pool, bool write, const Blocks& blocks, const ViewDict& views,
              const BlockOptions& options) {
             const TensorGroup local = GroupOf(views);
             return Transfer(views, write ? pool.Write(blocks, local, options)
                                          : pool.Read(blocks, local, options));
           })
      .def("prepare",
           [](const RemotePool& pool, bool write, const Blocks& blocks, const ViewDict& views) {
             const TensorGroup local = GroupOf(views);
             auto prepared = WithoutGil([&] {
               return write ? pool.PrepareWrite(blocks, local) : pool.PrepareRead(blocks, local);
             });
             return HeldTransfer{views, Checked(std::move(prepared))};
           });
  nb::class_<HeldTransfer>(module, "PreparedTransfer")
      .def("run", [](const HeldTransfer& held, const BlockOptions& options) {
        return Transfer(held.views, held.prepared.Run(options));
      });
}

}  // namespace tensorferry::python
