// Publishing and fetching versions of weights.

#include "python/native/bindings.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

// CUDA's handle for the calling thread's own stream.
constexpr uintptr_t kPerThreadStream = 2;

// A publication that Python owns, and the views that it serves unless it is a snapshot.
class HeldPublication {
 public:
  HeldPublication(nb::object views, Publication publication)
      : views_(std::move(views)), publication_(std::move(publication)) {}
  HeldPublication(HeldPublication&& other) noexcept
      // NOLINTNEXTLINE(performance-move-constructor-init): a publication is a shared handle.
      : views_(std::move(other.views_)), publication_(other.publication_) {}
  // A fetch's future may hold another handle, which must not go on serving once the views are gone.
  ~HeldPublication() {
    if (views_.is_valid()) publication_.Retire({absl::ZeroDuration()});
  }

  const Publication& get() const { return publication_; }

  size_t Retire(Seconds timeout) {
    const size_t revoked = Interruptibly([&](const std::stop_token& cancel) {
      return publication_.Retire({Timeout(timeout), cancel});
    });
    views_.reset();
    return revoked;
  }

 private:
  nb::object views_;
  Publication publication_;
};

// Each shard's name, view, offset and global shape.
using ShardList = ListOf<nb::typed<nb::tuple, nb::str, HeldView, IntTuple, IntTuple>>;

ShardGroup ShardsOf(const ShardList& shards) {
  ShardGroup group;
  group.reserve(shards.size());
  for (nb::handle shard : shards) {
    group.emplace_back(
        nb::cast<std::string>(shard[0]),
        Shard(nb::cast<const HeldView&>(shard[1]).view, DimsOf(nb::cast<nb::tuple>(shard[2])),
              DimsOf(nb::cast<nb::tuple>(shard[3]))));
  }
  return group;
}

HeldPublication Publish(Session& session, const std::string& name, const ShardList& shards,
                        int64_t version, int publishers, const nb::bytes& meta, Seconds timeout,
                        uintptr_t stream, bool copy, std::optional<uint8_t> dtype,
                        std::string device, std::optional<int> keep) {
  const ShardGroup group = ShardsOf(shards);
  PublishOptions options{version,          publishers, FromBytes(meta),
                         Timeout(timeout), {},         Stream(stream)};
  options.copy = copy;
  if (dtype) options.dtype = DType{*dtype};
  options.device = std::move(device);
  options.keep = keep;
  const nb::object borrowed = copy ? nb::object() : nb::object(shards);
  const auto publish = [&](const std::stop_token& cancel) {
    options.cancel = cancel;
    return session.Publish(name, group, options);
  };
  // Interruptibly would call from another thread, to which that handle means another stream.
  if (stream == kPerThreadStream)
    return {borrowed, Checked(WithoutGil([&] { return publish({}); }))};
  return {borrowed, Checked(Interruptibly(publish))};
}

// (version, run, meta, what was allocated, the publication or None).
nb::object FetchResult(const Future<Fetched>& future, nb::handle views) {
  Fetched fetched = Checked(future.Wait());
  const nb::object tensors = ToDict(std::move(fetched.tensors));
  nb::object publication = nb::none();
  if (fetched.publication) {
    publication = nb::cast(HeldPublication(nb::borrow(views), *std::move(fetched.publication)));
  }
  return nb::make_tuple(fetched.version, fetched.run, ToBytes(fetched.meta), tensors, publication);
}

Transfer Fetch(Session& session, std::string_view name, const std::optional<ShardList>& shards,
               std::optional<int64_t> version, bool cast, bool serve, std::string device,
               Seconds timeout, uintptr_t stream) {
  const FetchOptions options{version,          cast,          serve, std::move(device), nullptr,
                             Timeout(timeout), Stream(stream)};
  if (!shards) return {nb::none(), session.Fetch(name, options), &FetchResult};
  return {*shards, session.Fetch(name, ShardsOf(*shards), options), &FetchResult};
}

}  // namespace

void BindWeights(nb::module_& module) {
  module.def("publish", &Publish);
  module.def("fetch", &Fetch);
  module.def("wait_version", [](Session& session, const std::string& name,
                                std::optional<int64_t> after, Seconds timeout) {
    return CallBlocking(timeout, session, &Session::WaitVersion, name, after);
  });
  nb::class_<HeldPublication>(module, "Publication")
      .def_prop_ro("version", [](const HeldPublication& held) { return held.get().version(); })
      .def_prop_ro("run", [](const HeldPublication& held) { return held.get().run(); })
      .def_prop_ro("retired", [](const HeldPublication& held) { return held.get().retired(); })
      .def_prop_ro("bytes_sent",
                   [](const HeldPublication& held) { return held.get().bytes_sent(); })
      .def("retire", &HeldPublication::Retire)
      .def("wait_fetched", [](const HeldPublication& held, int readers, Seconds timeout) {
        CallBlocking(timeout, held.get(), &Publication::WaitFetched, readers);
      });
}

}  // namespace tensorferry::python
