#include "python/native/weights.h"

#include <nanobind/stl/string_view.h>

#include "python/native/options.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

// CUDA's handle for the calling thread's own stream.
constexpr uintptr_t kPerThreadStream = 2;

class HeldPublication {
 public:
  HeldPublication(nb::object views, Publication publication)
      : views_(std::move(views)), publication_(std::move(publication)) {}
  HeldPublication(HeldPublication&& other) noexcept
      // NOLINTNEXTLINE(performance-move-constructor-init): a publication is a shared handle.
      : views_(std::move(other.views_)), publication_(other.publication_) {}
  // A fetch's future may have a copy, which would outlive the views.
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

// From a list of (name, view, offset, global shape).
ShardGroup ShardsOf(const nb::list& shards) {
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

HeldPublication Publish(Session& session, const std::string& name, const nb::list& shards,
                        int64_t version, int publishers, const nb::bytes& meta, Seconds timeout,
                        uintptr_t stream, bool copy, std::optional<uint8_t> dtype,
                        std::string device, std::optional<int> keep) {
  const ShardGroup group = ShardsOf(shards);
  PublishOptions options{version,          publishers, {meta.c_str(), meta.size()},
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
  if (stream != kPerThreadStream) return {borrowed, Checked(Interruptibly(publish))};
  absl::StatusOr<Publication> published;
  WithoutGil([&] { published = publish({}); });
  return {borrowed, Checked(std::move(published))};
}

// (version, run, meta, what was allocated, the publication or None).
nb::object Outcome(const Future<Fetched>& future, nb::handle views) {
  Fetched fetched = Checked(future.Wait());
  nb::dict tensors;
  for (auto& [name, tensor] : fetched.tensors) tensors[Text(name)] = std::move(tensor);
  nb::object publication = nb::none();
  if (fetched.publication) {
    publication = nb::cast(HeldPublication(nb::borrow(views), *std::move(fetched.publication)));
  }
  return nb::make_tuple(fetched.version, fetched.run,
                        nb::bytes(fetched.meta.data(), fetched.meta.size()), tensors, publication);
}

Transfer Fetch(Session& session, std::string_view name, const std::optional<nb::list>& shards,
               std::optional<int64_t> version, bool cast, bool serve, std::string device,
               Seconds timeout, uintptr_t stream) {
  const FetchOptions options{version,          cast,          serve, std::move(device), nullptr,
                             Timeout(timeout), Stream(stream)};
  if (!shards) return {nb::none(), session.Fetch(name, options), &Outcome};
  return {*shards, session.Fetch(name, ShardsOf(*shards), options), &Outcome};
}

}  // namespace

void BindWeights(nb::module_& module) {
  module.def("publish", &Publish);
  module.def("fetch", &Fetch);
  module.def("wait_version", [](Session& session, const std::string& name,
                                std::optional<int64_t> after, Seconds timeout) {
    return Checked(Interruptibly([&](const std::stop_token& cancel) {
      return session.WaitVersion(name, after, {Timeout(timeout), cancel});
    }));
  });
  nb::class_<HeldPublication>(module, "Publication")
      .def_prop_ro("version", [](const HeldPublication& held) { return held.get().version(); })
      .def_prop_ro("run", [](const HeldPublication& held) { return held.get().run(); })
      .def_prop_ro("retired", [](const HeldPublication& held) { return held.get().retired(); })
      .def_prop_ro("bytes_sent",
                   [](const HeldPublication& held) { return held.get().bytes_sent(); })
      .def("retire", &HeldPublication::Retire)
      .def("wait_fetched", [](const HeldPublication& held, int readers, Seconds timeout) {
        Check(Interruptibly([&](const std::stop_token& cancel) {
          return held.get().WaitFetched(readers, {Timeout(timeout), cancel});
        }));
      });
}

}  // namespace tensorferry::python
