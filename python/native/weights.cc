// Publishing and fetching versions of weights.

#include "absl/cleanup/cleanup.h"

#include "base/status.h"
#include "base/text.h"
#include "python/native/bindings.h"
#include "python/native/publish_queue.h"
#include "python/native/structure_gate.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"
#include "tensorferry/errors.h"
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

HeldPublication Publish(Session& session, const PublishQueue::Place& place, const ShardList& shards,
                        int64_t version, int publishers, const nb::bytes& meta, double timeout,
                        uintptr_t stream, bool copy, std::optional<uint8_t> dtype,
                        std::string device, std::optional<int> keep, bool delta,
                        const nb::bytes& structure) {
  const ShardGroup group = ShardsOf(shards);
  PublishOptions options{version, publishers, FromBytes(meta), {}, {}, Stream(stream)};
  options.copy = copy;
  if (dtype) options.dtype = DType{*dtype};
  options.device = std::move(device);
  options.keep = keep;
  options.delta = delta;
  options.structure = FromBytes(structure);
  const nb::object borrowed = copy ? nb::object() : nb::object(shards);
  const auto publish = [&](const std::stop_token& cancel) -> absl::StatusOr<Publication> {
    const absl::Cleanup leave = [&] { place.Leave(); };
    const absl::StatusOr<absl::Duration> left = place.AwaitTurn(absl::Seconds(timeout), cancel);
    if (!left.ok()) {
      return WithContext(absl::StrCat("publish ", Quoted(place.name()), " version ", version),
                         left.status());
    }
    options.timeout = *left;
    options.cancel = cancel;
    return session.Publish(place.name(), group, options);
  };
  // Interruptibly would call from another thread, to which that handle means another stream.
  if (stream == kPerThreadStream)
    return {borrowed, Checked(WithoutGil([&] { return publish({}); }))};
  return {borrowed, Checked(Interruptibly(publish))};
}

// (version, run, meta, bytes received, what was allocated, structures, the publication or None).
nb::object OutcomeOf(Fetched fetched, nb::handle views) {
  const nb::object tensors = ToDict(std::move(fetched.tensors));
  nb::object publication = nb::none();
  if (fetched.publication) {
    publication = nb::cast(HeldPublication(nb::borrow(views), *std::move(fetched.publication)));
  }
  return nb::make_tuple(fetched.version, fetched.run, ToBytes(fetched.meta), fetched.bytes_received,
                        tensors, ToBytesList(fetched.structures), publication);
}

nb::object FetchResult(const Future<Fetched>& future, nb::handle views) {
  return OutcomeOf(Checked(future.Wait()), views);
}

Transfer Fetch(Session& session, std::string_view name, const std::optional<ShardList>& shards,
               std::optional<int64_t> version, bool cast, bool serve, bool delta,
               std::string device, Seconds timeout, uintptr_t stream,
               const std::optional<StructureGate>& gate) {
  FetchOptions options{version,          cast,           serve, std::move(device), nullptr,
                       Timeout(timeout), Stream(stream), delta};
  if (!shards) return {nb::none(), session.Fetch(name, options), &FetchResult};
  if (gate) options.check = gate->AsCheck();
  Future<Fetched> future = session.Fetch(name, ShardsOf(*shards), options);
  if (gate) future.OnDone(gate->AsCloser());
  return {*shards, std::move(future), &FetchResult};
}

// An update, and the views that it writes.
struct HeldUpdate {
  nb::object Apply(uintptr_t stream) {
    const auto apply = [&](const std::stop_token& cancel) {
      absl::StatusOr<Fetched> fetched = update.Apply(Stream(stream), {.cancel = cancel});
      if (fetched.ok()) written = true;
      return fetched;
    };
    // Without a stream to wait for, it is not worth a thread.
    const bool here = stream == 0 || stream == kPerThreadStream;
    Fetched fetched = Checked(here ? WithoutGil([&] { return apply({}); }) : Interruptibly(apply));
    views.reset();
    return OutcomeOf(std::move(fetched), nb::none());
  }

  nb::object views;
  Update update;
  bool written = false;
};

Transfer Prefetch(Session& session, std::string_view name, const ShardList& shards,
                  std::optional<int64_t> version, bool cast, uint64_t staging_limit,
                  Seconds timeout, uintptr_t stream, const std::optional<StructureGate>& gate) {
  PrefetchOptions options{version, cast, staging_limit, Timeout(timeout), Stream(stream)};
  if (gate) options.check = gate->AsCheck();
  Future<Update> future = session.Prefetch(name, ShardsOf(shards), options);
  if (gate) future.OnDone(gate->AsCloser());
  return {shards, std::move(future), [](const Future<Update>& done, nb::handle views) {
            return nb::cast(HeldUpdate{nb::borrow(views), Checked(done.Wait())});
          }};
}

TensorStream OpenStream(Session& session, const std::string& name, std::optional<int64_t> version,
                        const std::string& device, uint64_t buffer_size, Seconds timeout) {
  return Checked(Interruptibly([&](const std::stop_token& cancel) {
    return session.Stream(name, {version, device, buffer_size, Timeout(timeout), cancel});
  }));
}

std::optional<std::tuple<nb::str, Tensor>> NextOf(const TensorStream& stream) {
  while (true) {
    auto next = WithoutGil([&] { return stream.Next({kSignalCheck}); });
    if (IsStillPending(next.status())) {
      CheckSignals();
    } else if (auto item = Checked(std::move(next))) {
      return std::tuple(Text(item->first), std::move(item->second));
    } else {
      return std::nullopt;
    }
  }
}

void BindReadingInParts(nb::module_& module) {
  nb::class_<VersionInfo>(module, "VersionInfo")
      .def_ro("version", &VersionInfo::version)
      .def_ro("run", &VersionInfo::run)
      .def_prop_ro("meta", [](const VersionInfo& info) { return ToBytes(info.meta); })
      .def_prop_ro("structures",
                   [](const VersionInfo& info) { return ToBytesList(info.structures); })
      .def_prop_ro("tensors", [](const VersionInfo& info) {
        std::vector<std::tuple<nb::str, IntTuple, int>> tensors;
        tensors.reserve(info.tensors.size());
        for (const PublishedTensor& each : info.tensors)
          tensors.emplace_back(Text(each.name), TupleOf(each.shape), static_cast<int>(each.dtype));
        return tensors;
      });
  nb::class_<TensorStream>(module, "TensorStream")
      .def_prop_ro("info", &TensorStream::info)
      .def("next", &NextOf)
      .def("close", [](const TensorStream& stream) { WithoutGil([&] { stream.Close(); }); });
  module.def("inspect", [](Session& session, const std::string& name,
                           std::optional<int64_t> version, Seconds timeout) {
    return CallBlocking(timeout, session, &Session::Inspect, name, version);
  });
  module.def("stream", &OpenStream);
}

}  // namespace

void BindWeights(nb::module_& module) {
  BindStructureGate(module);
  nb::class_<PublishQueue::Place>(module, "PublishPlace").def("leave", &PublishQueue::Place::Leave);
  nb::class_<PublishQueue>(module, "PublishQueue")
      .def(nb::init<>())
      .def("join", &PublishQueue::Join);
  module.def("publish", &Publish);
  module.def("fetch", &Fetch);
  module.def("prefetch", &Prefetch);
  BindReadingInParts(module);
  nb::class_<HeldUpdate>(module, "Update")
      .def_prop_ro("version", [](const HeldUpdate& held) { return held.update.result().version; })
      .def_prop_ro("run", [](const HeldUpdate& held) { return held.update.result().run; })
      .def_prop_ro("meta",
                   [](const HeldUpdate& held) { return ToBytes(held.update.result().meta); })
      .def_prop_ro("bytes_received",
                   [](const HeldUpdate& held) { return held.update.result().bytes_received; })
      .def_ro("written", &HeldUpdate::written)
      .def("apply", &HeldUpdate::Apply);
  module.def("wait_version", [](Session& session, const std::string& name,
                                std::optional<int64_t> after, Seconds timeout) {
    return CallBlocking(timeout, session, &Session::WaitVersion, name, after);
  });
  nb::class_<HeldPublication>(module, "Publication")
      .def_prop_ro("version", [](const HeldPublication& held) { return held.get().version(); })
      .def_prop_ro("run", [](const HeldPublication& held) { return held.get().run(); })
      .def_prop_ro("retired", [](const HeldPublication& held) { return held.get().retired(); })
      .def_prop_ro("drained", [](const HeldPublication& held) { return held.get().drained(); })
      .def_prop_ro("bytes_sent",
                   [](const HeldPublication& held) { return held.get().bytes_sent(); })
      .def("retire", &HeldPublication::Retire)
      .def("wait_fetched", [](const HeldPublication& held, int readers, Seconds timeout) {
        CallBlocking(timeout, held.get(), &Publication::WaitFetched, readers);
      });
}

}  // namespace tensorferry::python
