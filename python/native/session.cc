// A session's membership, paths and end.

#include "tensorferry/session.h"

#include "python/native/bindings.h"
#include "python/native/transfer.h"

namespace tensorferry::python {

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
      .def("end",
           [](Session& session, std::string_view name, const std::string& to, Seconds timeout) {
             return Transfer(nb::object(),
                             session.End(name, {.to = to, .timeout = Timeout(timeout)}));
           })
      .def("members", &Session::Members)
      .def("watch", &Session::Watch)
      .def("barrier",
           [](Session& session, const std::string& name, const std::string& job,
              std::optional<int> count, Seconds timeout) {
             Check(Interruptibly([&](const std::stop_token& cancel) {
               return session.Barrier(name, {job, Timeout(timeout), cancel, count});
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
