// Sending, receiving and a session's membership.

#include "tensorferry/session.h"

#include "python/native/bindings.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"

namespace tensorferry::python {
namespace {

// (source, meta, tensors): a Tensor, a dict of them, or None if the caller gave the destination.
nb::object ReceiveResult(const Future<Message>& future, nb::handle /*views*/) {
  Message message = Checked(future.Wait());
  nb::object tensors = nb::none();
  if (message.is_group) {
    tensors = ToDict(std::move(message.group));
  } else if (message.tensor.data() != nullptr) {
    tensors = nb::cast(std::move(message.tensor));
  }
  return nb::make_tuple(Text(message.source), ToBytes(message.meta), tensors);
}

Transfer Send(Session& session, std::string_view name, ViewOrDict views, std::string to,
              int64_t step, const nb::bytes& meta, Seconds timeout, uintptr_t stream) {
  const SendOptions options{std::move(to), step, FromBytes(meta), Timeout(timeout), Stream(stream)};
  return {nb::borrow(views), WithViews(views, [&](const auto& tensors) {
            return session.Send(name, tensors, options);
          })};
}

Transfer Recv(Session& session, std::string_view name, std::optional<ViewOrDict> views,
              std::string source, int64_t step, std::string device, Seconds timeout,
              uintptr_t stream) {
  const RecvOptions options{std::move(source), step, std::move(device), Timeout(timeout),
                            Stream(stream)};
  if (!views) return {nb::object(), session.Recv(name, options), &ReceiveResult};
  return {nb::borrow(*views),
          WithViews(*views, [&](const auto& out) { return session.Recv(name, out, options); }),
          &ReceiveResult};
}

}  // namespace

PathRow ToRow(const Path& path) {
  return {NameOf(path.transport), Text(path.interface),           Text(path.fallback_reason),
          NameOf(path.gpu),       Text(path.gpu_fallback_reason), path.encrypted};
}

void BindSession(nb::module_& module) {
  module.attr("ANY") = kAny;
  nb::class_<MemberWatch>(module, "MemberWatch")
      .def("next", [](MemberWatch& watch, Seconds timeout) {
        const MemberChange change = CallBlocking(timeout, watch, &MemberWatch::Next);
        return std::tuple(static_cast<int>(change.kind), change.name, Text(change.reason));
      });

  nb::class_<Session>(module, "Session")
      .def_prop_ro("worker_name", &Session::worker_name)
      .def("send", &Send)
      .def("recv", &Recv)
      .def("unreceive",
           [](Session& session, const Transfer& receive) {
             const Future<Message>& future = receive.future<Message>();
             Check(WithoutGil([&] { return session.Unreceive(future); }));
           })
      .def("end",
           [](Session& session, std::string_view name, const std::string& to, Seconds timeout) {
             return Transfer(nb::object(),
                             session.End(name, {.to = to, .timeout = Timeout(timeout)}));
           })
      .def("members", &Session::Members)
      .def("watch", &Session::Watch)
      .def("barrier",
           [](Session& session, const std::string& name, const std::string& job, Seconds timeout) {
             Check(Interruptibly([&](const std::stop_token& cancel) {
               return session.Barrier(name, {job, Timeout(timeout), cancel});
             }));
           })
      .def("path_to",
           [](Session& session, const std::string& peer, Seconds timeout) {
             return ToRow(CallBlocking(timeout, session, &Session::PathTo, peer));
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
      .def("close", [](Session& session, Seconds timeout) {
        CallBlocking(timeout, session, &Session::Close);
      });
}

}  // namespace tensorferry::python
