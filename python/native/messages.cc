// Sending and receiving. A small message's time is mostly Python's, so each call here does all that
// its method in _sessions/session.py promises.

#include "python/native/arguments.h"
#include "python/native/bindings.h"
#include "python/native/objects.h"
#include "python/native/results.h"
#include "python/native/transfer.h"
#include "python/native/viewer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

// From _sessions/session.py.
struct MessageHooks {
  nb::handle tensors_of;
  nb::handle destination_of;
  nb::handle message_of;
} message_hooks;

bool MayBeModule(nb::handle value) {
  return !Viewer::IsPlain(value) && !PyDict_CheckExact(value.ptr());
}

nb::object AsSent(Tensor& tensor) {
  const Origin origin = tensor.view().origin;
  return ToPython(std::move(tensor), origin);
}

// A tensor, a dict of them, or None if the caller gave the destination.
nb::object Allocated(Message& message) {
  if (!message.is_group)
    return message.tensor.data() == nullptr ? nb::none() : AsSent(message.tensor);
  nb::dict tensors;
  for (auto& [name, tensor] : message.group) tensors[Text(name)] = AsSent(tensor);
  return tensors;
}

nb::object ValueResult(const Future<Message>& future, nb::handle /*views*/) {
  absl::StatusOr<Message> message = future.Wait();
  Check(message.status());
  return Allocated(*message);
}

// (what was allocated, source, meta)
nb::object MessageResult(const Future<Message>& future, nb::handle /*views*/) {
  Message message = Checked(future.Wait());
  return nb::make_tuple(Allocated(message), Text(message.source), ToBytes(message.meta));
}

enum class Mode : uint8_t { kBlocking, kDetached };

// Returns a blocking call's value, or a detached call's Transfer.
nb::any Conduct(Mode mode, Transfer& transfer, nb::handle session, Viewer& viewer) {
  if (mode == Mode::kBlocking) return transfer.Finish();
  transfer.Detach(nb::borrow(session), std::move(viewer.holds()));
  return nb::borrow<nb::any>(nb::cast(std::move(transfer)));
}

// A transfer that outlasts its call takes the views along.
nb::object TakeAlong(Mode mode, ViewedValue& viewed) {
  return mode == Mode::kDetached ? nb::cast(std::move(viewed)) : nb::object();
}

// A blocking call is given the _core.Session. A detached one is given the tensorferry.Session, to
// keep it alive. With both there would be nine parameters, for which nanobind is slower.
nb::object NativeOf(Mode mode, nb::handle session) {
  return mode == Mode::kBlocking ? nb::borrow(session) : Get<"_native">(session);
}

template <Mode kMode>
nb::any Send(nb::handle session, Anything name, Anything value, Anything to, Anything step,
             const std::optional<nb::bytes>& meta, Anything timeout, Anything stream) {
  nb::object tensors = nb::borrow(OrNone(value));
  if (MayBeModule(tensors)) tensors = Invoke(message_hooks.tensors_of, tensors);
  Viewer viewer(stream, {.blocks = kMode == Mode::kBlocking});
  ViewedValue viewed = viewer.ViewValue(tensors);
  const std::string_view key = TextOf(OrNone(name), "name");
  const SendOptions options{std::string(TextOf(OrNone(to), "to")), Int64Of(OrNone(step), "step"),
                            meta ? FromBytes(*meta) : "", Timeout(SecondsOf(timeout)),
                            Stream(viewer.stream())};
  auto& sender = nb::cast<Session&>(NativeOf(kMode, session));
  Future<void> sent =
      viewed.With([&](const auto& from) { return sender.Send(key, from, options); });
  Transfer transfer(TakeAlong(kMode, viewed), std::move(sent));
  return Conduct(kMode, transfer, session, viewer);
}

template <Mode kMode, bool kAsMessage>
nb::any Recv(nb::handle session, Anything name, Anything source, Anything step, Anything out,
             std::optional<std::string_view> device, Anything timeout, Anything stream) {
  Transfer::Ending ending{.then = {}, .convert = {}, .out = ObjectOf(out)};
  if (kAsMessage) ending.convert = nb::borrow(message_hooks.message_of);
  nb::object tensors = ending.out;
  if (out && MayBeModule(*out)) {
    const nb::object destination = Invoke(message_hooks.destination_of, *out);
    tensors = destination[0];
    if (nb::object then = destination[1]; !then.is_none()) ending.then = std::move(then);
  }
  Viewer viewer(stream, {.writes = true, .blocks = kMode == Mode::kBlocking});
  ViewedValue viewed = out ? viewer.ViewValue(tensors) : ViewedValue();
  const std::string_view key = TextOf(OrNone(name), "name");
  const RecvOptions options{std::string(TextOf(OrNone(source), "source")),
                            Int64Of(OrNone(step), "step"), std::string(device.value_or("")),
                            Timeout(SecondsOf(timeout)), Stream(viewer.stream())};
  nb::object native = NativeOf(kMode, session);
  auto& receiver = nb::cast<Session&>(native);
  Future<Message> received =
      out ? viewed.With([&](const auto& into) { return receiver.Recv(key, into, options); })
          : receiver.Recv(key, options);
  Transfer transfer(out ? TakeAlong(kMode, viewed) : nb::object(), std::move(received),
                    kAsMessage ? &MessageResult : &ValueResult);
  transfer.SetEnding(std::move(ending));
  transfer.SetReceiver(std::move(native));
  return Conduct(kMode, transfer, session, viewer);
}

}  // namespace

void BindMessages(nb::module_& module) {
  module.def("set_message_hooks", [](nb::object tensors_of, nb::object destination_of,
                                     nb::object message_of) {
    message_hooks = {tensors_of.release(), destination_of.release(), message_of.release()};
  });
  module.def("send", &Send<Mode::kBlocking>);
  module.def("isend", &Send<Mode::kDetached>);
  module.def("recv", &Recv<Mode::kBlocking, false>);
  module.def("irecv", &Recv<Mode::kDetached, false>);
  module.def("recv_message", &Recv<Mode::kBlocking, true>);
  module.def("irecv_message", &Recv<Mode::kDetached, true>);
}

}  // namespace tensorferry::python
