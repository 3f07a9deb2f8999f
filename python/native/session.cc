#include "python/native/session.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/native/calls.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

// (source, meta, tensors): a Tensor, a dict of them, or None if the caller gave the destination.
nb::object Outcome(const Future<Message>& future, nb::handle /*views*/) {
  Message message = Checked(future.Wait());
  nb::object tensors = nb::none();
  if (message.is_group) {
    tensors = nb::dict();
    for (auto& [name, tensor] : message.group) tensors[Text(name)] = std::move(tensor);
  } else if (message.tensor.data() != nullptr) {
    tensors = nb::cast(std::move(message.tensor));
  }
  return nb::make_tuple(Text(message.source), nb::bytes(message.meta.data(), message.meta.size()),
                        tensors);
}

Transfer Send(Session& session, std::string_view name, nb::handle views, std::string to,
              int64_t step, const nb::bytes& meta, std::optional<double> timeout,
              uintptr_t stream) {
  const SendOptions options{
      std::move(to), step, {meta.c_str(), meta.size()}, Timeout(timeout), Stream(stream)};
  return {nb::borrow(views), WithViews(views, [&](const auto& tensors) {
            return session.Send(name, tensors, options);
          })};
}

Transfer Recv(Session& session, std::string_view name, std::optional<nb::handle> views,
              std::string source, int64_t step, std::string device, std::optional<double> timeout,
              uintptr_t stream) {
  const RecvOptions options{std::move(source), step, std::move(device), Timeout(timeout),
                            Stream(stream)};
  if (!views) return {nb::object(), session.Recv(name, options), &Outcome};
  return {nb::borrow(*views),
          WithViews(*views, [&](const auto& out) { return session.Recv(name, out, options); }),
          &Outcome};
}

}  // namespace

nb::tuple ToTuple(const Path& path) {
  return nb::make_tuple(NameOf(path.transport), Text(path.interface), Text(path.fallback_reason),
                        NameOf(path.gpu), Text(path.gpu_fallback_reason));
}

void BindSession(nb::module_& module) {
  module.attr("ANY") = kAny;
  nb::class_<MemberWatch>(module, "MemberWatch")
      .def("next", [](MemberWatch& watch, std::optional<double> timeout) {
        const MemberChange change = Checked(Interruptibly([&](const std::stop_token& cancel) {
          return watch.Next({Timeout(timeout), cancel});
        }));
        return nb::make_tuple(static_cast<int>(change.kind), change.name, Text(change.reason));
      });

  nb::class_<Session>(module, "Session")
      .def_prop_ro("worker_name", &Session::worker_name)
      .def("send", &Send)
      .def("recv", &Recv)
      .def("unreceive",
           [](Session& session, const Transfer& receive) {
             const Future<Message>& future = receive.future<Message>();
             absl::Status status;
             WithoutGil([&] { status = session.Unreceive(future); });
             Check(status);
           })
      .def("end",
           [](Session& session, std::string_view name, const std::string& to,
              std::optional<double> timeout) {
             return Transfer(nb::object(),
                             session.End(name, {.to = to, .timeout = Timeout(timeout)}));
           })
      .def("members", &Session::Members)
      .def("watch", &Session::Watch)
      .def("barrier",
           [](Session& session, const std::string& name, const std::string& job,
              std::optional<double> timeout) {
             Check(Interruptibly([&](const std::stop_token& cancel) {
               return session.Barrier(name, {job, Timeout(timeout), cancel});
             }));
           })
      .def("path_to",
           [](Session& session, const std::string& peer, std::optional<double> timeout) {
             return ToTuple(Checked(Interruptibly([&](const std::stop_token& cancel) {
               return session.PathTo(peer, {Timeout(timeout), cancel});
             })));
           })
      .def("abort_step",
           [](Session& session, int64_t step, const std::string& reason) {
             session.AbortStep(step, absl::AbortedError(reason));
           })
      .def("abort",
           [](Session& session, const std::string& reason) {
             WithoutGil([&] { session.Abort(absl::AbortedError(reason)); });
           })
      .def("leave", [](Session& session) { WithoutGil([&] { session.Leave(); }); })
      .def("close", [](Session& session, std::optional<double> timeout) {
        Check(Interruptibly([&](const std::stop_token& cancel) {
          return session.Close({Timeout(timeout), cancel});
        }));
      });
}

}  // namespace tensorferry::python
