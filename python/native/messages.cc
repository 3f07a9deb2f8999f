// Sending and receiving. A small message's time is mostly Python's, so each call here does all that
// its method in _sessions/session.py promises.

#include "python/native/arguments.h"
#include "python/native/bindings.h"
#include "python/native/filling.h"
#include "python/native/objects.h"
#include "python/native/results.h"
#include "python/native/transfer.h"
#include "python/native/viewer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

// From _sessions/session.py.
struct MessageHooks {
  nb::handle flatten;
  nb::handle rebuild;
  nb::handle destination_of;
  nb::handle value_of;
  nb::handle message_of;
} message_hooks;

// These two spare the commonest values a call to Python, which decides about all others.
bool IsSurelyTensor(nb::handle value) {
  return Viewer::IsPlain(value) ||
         (PyObject_CheckBuffer(value.ptr()) != 0 && !nb::isinstance<nb::str>(value));
}

// Among destinations, `bytes` is a plain value.
bool IsSurelyFlat(nb::handle value, bool is_destination) {
  if (!nb::isinstance<nb::dict>(value)) return false;
  PyObject* key = nullptr;
  PyObject* each = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(value.ptr(), &place, &key, &each) != 0;) {
    if (!IsSurelyTensor(each) || (is_destination && nb::isinstance<nb::bytes>(each))) return false;
    if (PyUnicode_AsUTF8AndSize(key, nullptr) == nullptr) {
      PyErr_Clear();
      return false;
    }
  }
  return true;
}

nb::object AsSent(Tensor& tensor) {
  const Origin origin = tensor.view().origin;
  return ToPython(std::move(tensor), origin);
}

// The value, or None if the caller gave a lone tensor as the destination.
nb::object Allocated(Message& message) {
  if (!message.is_group)
    return message.tensor.data() == nullptr ? nb::none() : AsSent(message.tensor);
  nb::dict tensors;
  for (auto& [name, tensor] : message.group) tensors[Text(name)] = AsSent(tensor);
  if (message.structure.empty()) return tensors;
  return Invoke(message_hooks.rebuild, tensors, ToBytes(message.structure));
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

// As those two, for a receive into a group.
template <bool kAsMessage>
nb::object FilledResult(const Future<Message>& future, nb::handle views) {
  Message message = Checked(future.Wait());
  if (views.is_valid()) {  // Only the first time.
    nb::cast<Filling::Views&>(views).filling->SetMessage(future, std::move(message.structure));
  }
  if (!kAsMessage) return nb::none();
  return nb::make_tuple(nb::none(), Text(message.source), ToBytes(message.meta));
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

// None stands for all the other members.
std::optional<Strings> ReceiversOf(Anything to) {
  if (!to) return std::nullopt;
  Strings names;
  const nb::object listed = ResultOf([&] { return PySequence_Tuple(to->ptr()); });
  for (const nb::handle each : listed) names.emplace_back(TextOf(each, "each of to"));
  return names;
}

template <Mode kMode, bool kToMany>
nb::any Send(nb::handle session, Anything name, Anything value, Anything to, Anything step,
             const std::optional<nb::bytes>& meta, Anything timeout, Anything stream) {
  if (!kToMany && to && (nb::isinstance<nb::list>(*to) || nb::isinstance<nb::tuple>(*to))) {
    return Send<kMode, true>(session, name, value, to, step, meta, timeout, stream);
  }
  nb::object tensors = nb::borrow(OrNone(value));
  std::string structure;
  if (!IsSurelyTensor(tensors) && !IsSurelyFlat(tensors, /*is_destination=*/false)) {
    const nb::object flattened = Invoke(message_hooks.flatten, tensors);
    tensors = flattened[0];
    structure = FromBytes(nb::cast<nb::bytes>(flattened[1]));
  }
  Viewer viewer(stream, {.blocks = kMode == Mode::kBlocking});
  ViewedValue viewed = viewer.ViewValue(tensors);
  const std::string_view key = TextOf(OrNone(name), "name");
  const auto receivers = [&] {
    if constexpr (kToMany) {
      return ReceiversOf(to);
    } else {
      return std::string(TextOf(OrNone(to), "to"));
    }
  };
  const std::conditional_t<kToMany, BroadcastOptions, SendOptions> options{
      receivers(),
      Int64Of(OrNone(step), "step"),
      meta ? FromBytes(*meta) : "",
      Timeout(SecondsOf(timeout)),
      Stream(viewer.stream()),
      std::move(structure)};
  auto& sender = nb::cast<Session&>(NativeOf(kMode, session));
  Future<void> sent = viewed.With([&](const auto& from) {
    if constexpr (kToMany) {
      return sender.Broadcast(key, from, options);
    } else {
      return sender.Send(key, from, options);
    }
  });
  Transfer transfer(TakeAlong(kMode, viewed), std::move(sent));
  return Conduct(kMode, transfer, session, viewer);
}

template <Mode kMode, bool kAsMessage>
nb::any Recv(nb::handle session, Anything name, Anything source, Anything step, Anything out,
             std::optional<std::string_view> device, Anything timeout, Anything stream) {
  Transfer::Ending ending{.then = {}, .convert = {}, .out = ObjectOf(out)};
  if (kAsMessage) ending.convert = nb::borrow(message_hooks.message_of);
  nb::object tensors = ending.out;
  if (out && !IsSurelyTensor(*out) && !IsSurelyFlat(*out, /*is_destination=*/true)) {
    if (nb::object nested = Invoke(message_hooks.destination_of, *out); !nested.is_none()) {
      tensors = Get<"tensors">(nested);
      ending.out = std::move(nested);
      if (!kAsMessage) ending.convert = nb::borrow(message_hooks.value_of);
    }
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
  nb::object views;  // A blocking call may need them to give its message back, even at its end.
  Transfer::Convert<Message> result = kAsMessage ? &MessageResult : &ValueResult;
  if (viewed.is_group) {
    ending.then = nb::cast(Filling(ending.out, native));
    views = nb::cast(Filling::Views{std::move(viewed), nb::inst_ptr<Filling>(ending.then)});
    result = &FilledResult<kAsMessage>;
  } else if (out) {
    views = TakeAlong(kMode, viewed);
  }
  Transfer transfer(views, std::move(received), result);
  transfer.SetEnding(std::move(ending));
  transfer.SetReceiver(std::move(native));
  return Conduct(kMode, transfer, session, viewer);
}

}  // namespace

void BindMessages(nb::module_& module) {
  BindFilling(module);
  module.def("set_message_hooks",
             [](nb::object flatten, nb::object rebuild, nb::object destination_of,
                nb::object value_of, nb::object message_of) {
               message_hooks = {flatten.release(), rebuild.release(), destination_of.release(),
                                value_of.release(), message_of.release()};
             });
  module.def("send", &Send<Mode::kBlocking, false>);
  module.def("isend", &Send<Mode::kDetached, false>);
  module.def("broadcast", &Send<Mode::kBlocking, true>);
  module.def("ibroadcast", &Send<Mode::kDetached, true>);
  module.def("recv", &Recv<Mode::kBlocking, false>);
  module.def("irecv", &Recv<Mode::kDetached, false>);
  module.def("recv_message", &Recv<Mode::kBlocking, true>);
  module.def("irecv_message", &Recv<Mode::kDetached, true>);
}

}  // namespace tensorferry::python
