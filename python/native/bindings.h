// What the files of this folder define for each other. Each Bind function is in the file of that
// name, and runs once, when Python imports the module.
#pragma once

#include <cstdint>

#include "python/native/types.h"
#include "tensorferry/op.h"
#include "tensorferry/path.h"

namespace tensorferry::python {

void BindArguments(nb::module_& module);
void BindClient(nb::module_& module);
void UseTorchAllocator();
void BindEvents(nb::module_& module);
void BindGraphs(nb::module_& module);
void BindJobs(nb::module_& module);
void BindMessages(nb::module_& module);
void BindOps(nb::module_& module);
void BindPools(nb::module_& module);
void BindResults(nb::module_& module);
void BindServers(nb::module_& module);
void BindSession(nb::module_& module);
void BindTensors(nb::module_& module);
void BindTransfer(nb::module_& module);
void BindViewer(nb::module_& module);
void BindWeights(nb::module_& module);

// Tells Python's event thread that the transfer with this token is done. Any thread may call it,
// without the GIL.
void PostDone(uint64_t token);

// The ops that Python has added to an OpQueue.
std::vector<Op> OpsOf(nb::handle queue);

// The fields of tensorferry.Path.
using PathRow = std::tuple<std::string_view, nb::str, nb::str, std::string_view, nb::str, bool>;
PathRow ToRow(const Path& path);

// Name, start and stop.
using TaskRow = std::tuple<nb::bytes, int64_t, std::optional<int64_t>>;
TaskRow ToRow(const Task& task);

// A Tensor or a dict of them, epoch, task and index.
using ElementRow = std::tuple<nb::any, int64_t, int64_t, int64_t>;
std::optional<ElementRow> ToRow(std::optional<Element> element);

}  // namespace tensorferry::python
