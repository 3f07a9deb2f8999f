// Building graphs and running their steps.

#include "base/device_name.h"
#include "python/native/bindings.h"
#include "python/native/tensors.h"
#include "python/native/transfer.h"
#include "tensorferry/session.h"

namespace tensorferry::python {
namespace {

// The destinations, device, timeout and stream.
using StepOptionTuple = nb::typed<nb::tuple, ListOf<HeldView>, std::string, Seconds, uintptr_t>;

std::vector<TensorView> ViewsOf(const nb::list& views) {
  std::vector<TensorView> list;
  for (nb::handle view : views) list.push_back(nb::cast<const HeldView&>(view).view);
  return list;
}

StepOptions OptionsOf(const nb::tuple& given) {
  return {ViewsOf(nb::borrow<nb::list>(given[0])), nb::cast<std::string>(given[1]),
          Timeout(nb::cast<Seconds>(given[2])), Stream(nb::cast<uintptr_t>(given[3]))};
}

// The device name `inner`, with the parts that it leaves open taken from `outer`.
std::string NestDevices(const std::string& outer, const std::string& inner) {
  const DeviceName around = Checked(DeviceName::Parse(outer));
  DeviceName name = Checked(DeviceName::Parse(inner));
  if (name.job == around.job || !name.job || !around.job) {
    if (!name.job) name.job = around.job;
    if (!name.replica) name.replica = around.replica;
    if (!name.task) name.task = around.task;
  }
  if (!name.type) name.type = around.type;
  if (!name.index && name.type == around.type) name.index = around.index;
  return name.ToString();
}

void BindBuilder(nb::module_& module) {
  module.def("nest_devices", &NestDevices);
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def_static("from_text",
                  [](const nb::bytes& text) {
                    return Checked(Graph::FromText({text.c_str(), text.size()}));
                  })
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) {
                    return Checked(Graph::FromBytes({bytes.c_str(), bytes.size()}));
                  })
      .def("node",
           [](Graph& graph, std::string_view op, const Strings& inputs, const Attrs& attrs,
              const std::string& name, const std::string& device, const Strings& after) {
             return graph.Node(op, inputs, attrs, {name, device, after});
           })
      .def("constant",
           [](Graph& graph, const HeldView& value, const std::string& name,
              const std::string& device, const Strings& after) {
             if (value.view.device != DeviceId()) {  // Raises now. `graph` would keep the error.
               Graph trial;
               trial.Constant(value.view, {name});
               Check(trial.status());
             }
             return graph.Constant(value.view, {name, device, after});
           })
      .def("to_text", &Graph::ToText)
      .def("to_dot", &Graph::ToDot)
      .def("to_bytes", [](const Graph& graph) { return ToBytes(graph.ToBytes()); });
}

void BindSteps(nb::module_& module) {
  nb::class_<Callable>(module, "Callable")
      .def("run",
           [](const Callable& callable, const ListOf<HeldView>& feeds,
              const StepOptionTuple& options) {
             return Transfer(nb::make_tuple(feeds, options),
                             callable.Run(ViewsOf(feeds), OptionsOf(options)),
                             [](const Future<Fetches>& step, nb::handle) {
                               return nb::cast(Checked(step.Wait()));
                             });
           })
      .def("release", &Callable::Release)
      .def("to_dot", &Callable::ToDot);

  nb::class_<PartialRun>(module, "PartialRun")
      .def("run",
           [](PartialRun& run, const ViewDict& views, const Strings& fetches,
              const StepOptionTuple& given) {
             const TensorGroup feeds = GroupOf(views);
             const StepOptions options = OptionsOf(given);
             return Checked(Interruptibly([&](const std::stop_token& cancel) {
               return run.Run(feeds, fetches, options, cancel);
             }));
           })
      .def("cancel", &PartialRun::Cancel);
}

}  // namespace

void BindGraphs(nb::module_& module) {
  BindBuilder(module);
  BindSteps(module);
  module.def("extend", [](Session& session, const Graph& graph, Seconds timeout) {
    return CallBlocking(timeout, session, &Session::Extend, graph);
  });
  module.def("run", [](Session& session, const ViewDict& views, const Strings& fetches,
                       const Strings& targets, const StepOptionTuple& given) {
    const TensorGroup feeds = GroupOf(views);
    const StepOptions options = OptionsOf(given);
    return Checked(Interruptibly([&](const std::stop_token& cancel) {
      return session.Run(feeds, fetches, targets, options, cancel);
    }));
  });
  module.def("make_callable", [](Session& session, const Strings& feeds, const Strings& fetches,
                                 const Strings& targets, int max_in_flight, Seconds timeout) {
    return Checked(Interruptibly([&](const std::stop_token& cancel) {
      return session.MakeCallable({feeds, fetches, targets},
                                  {max_in_flight, Timeout(timeout), cancel});
    }));
  });
  module.def("begin_partial_run", [](Session& session, const Strings& feeds, const Strings& fetches,
                                     const Strings& targets, Seconds timeout) {
    return CallBlocking(timeout, session, &Session::BeginPartialRun,
                        StepSpec{feeds, fetches, targets});
  });
}

}  // namespace tensorferry::python
