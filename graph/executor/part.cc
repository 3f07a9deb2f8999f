#include "graph/executor/part.h"

#include "base/limits.h"
#include "graph/nodes.h"

namespace tensorferry {
namespace {

absl::Status Malformed() { return absl::DataLossError("the part is malformed"); }

absl::Status CheckArity(const v1::OpSignature& signature, size_t inputs, const Kernel& kernel) {
  FERRY_ASSIGN_OR_RETURN(const DTypes outputs,
                         InferDTypes(signature, DTypes(inputs), kernel.attrs));
  if (outputs.size() == kernel.output_count) return absl::OkStatus();
  return Invalid("it has ", kernel.output_count, " outputs, but this worker's op has ",
                 outputs.size());
}

}  // namespace

absl::Status Part::Build(const v1::RegisterPart& request) {
  for (const v1::PartNode& given : request.part().nodes()) {
    const absl::Status status = AddNode(given, request.caller());
    FERRY_RETURN_IF_ERROR(given.has_op() ? AtNode(given.op().name(), status) : status);
  }
  for (const Node& node : nodes) {
    if (!node.is_ordered()) continue;
    for (uint32_t input : node.inputs) {
      node.kernel->owns_input.push_back(use_counts[input] == 1 && IsNewlyAllocated(input));
    }
  }
  return absl::OkStatus();
}

bool Part::IsNewlyAllocated(uint32_t output) const {
  using enum Builtin;
  const Kernel* kernel = nodes[producers_[output]].kernel.get();
  const std::optional<Builtin> op = kernel != nullptr ? kernel->builtin : std::nullopt;
  return !op || op == kSlice || op == kConcat || op == kAdd || op == kCast;
}

absl::Status Part::AddNode(const v1::PartNode& given, const std::string& caller) {
  FERRY_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(given.device()));
  FERRY_ASSIGN_OR_RETURN(const Device* device, devices_.Find(name));
  if (device == nullptr || given.output_count() > kMaxOpArguments) return Malformed();
  Node& node = nodes.emplace_back();
  node.device = device->id;
  FERRY_RETURN_IF_ERROR(AddEdges(given, node));

  if (!given.has_op()) {
    node.sends = given.has_send();
    const v1::Edge& edge = node.sends ? given.send() : given.receive();
    node.key = edge.key();
    node.with_caller = edge.peer().empty();
    node.peer = node.with_caller ? caller : edge.peer();
    if (node.sends && !node.with_caller) destinations.insert(node.peer);
    return node.sends || given.output_count() == 1 ? absl::OkStatus() : Malformed();
  }
  Kernel& kernel = *(node.kernel = std::make_unique<Kernel>());
  kernel.node = given.op().name();
  kernel.op = given.op().op();
  kernel.devices = &devices_;
  kernel.device = device;
  kernel.output_count = given.output_count();
  kernel.builtin = FindBuiltin(kernel.op);
  FERRY_ASSIGN_OR_RETURN(kernel.attrs, ReadAttrs(given.op().attr()));
  if (kernel.builtin) return PrepareBuiltin(*kernel.builtin, given, kernel);
  kernel.registered = graph_env.ops->Find(kernel.op, v1::OpSignature::KERNEL);
  if (kernel.registered == nullptr || !RunsOn(kernel.registered->signature, device->id)) {
    return Invalid("this worker has no op ", Quoted(kernel.op), " for ", given.device());
  }
  return CheckArity(kernel.registered->signature, given.inputs_size(), kernel);
}

absl::Status Part::AddEdges(const v1::PartNode& given, Node& node) {
  const uint32_t number = nodes.size() - 1;
  for (uint32_t input : given.inputs()) {
    if (input >= producers_.size() || nodes[producers_[input]].device != node.device) {
      return Malformed();
    }
    node.inputs.push_back(input);
    ++use_counts[input];
    nodes[producers_[input]].successors.push_back(number);
  }
  for (uint32_t earlier : given.after()) {
    if (earlier >= number) return Malformed();
    nodes[earlier].successors.push_back(number);
  }
  pending_counts.push_back(given.inputs_size() + given.after_size());
  node.first_output = producers_.size();
  producers_.insert(producers_.end(), given.output_count(), number);
  use_counts.resize(producers_.size());
  return absl::OkStatus();
}

absl::Status Part::PrepareBuiltin(Builtin op, const v1::PartNode& given, Kernel& kernel) {
  const bool assigns = IsAssignment(op);
  FERRY_RETURN_IF_ERROR(
      CheckArity(SignatureOf(op), given.inputs_size() + (assigns ? 1 : 0), kernel));
  const v1::Node& source = assigns ? given.variable() : given.op();
  FERRY_ASSIGN_OR_RETURN(kernel.settings,
                         BuiltinSettings::Read(assigns ? Builtin::kVariable : op, source));
  kernel.variable = source.name();
  if (op != Builtin::kConstant) return absl::OkStatus();
  if (source.value().has_held()) {
    held_constants.push_back({&kernel, source.value()});
    return absl::OkStatus();
  }
  const MutexLock lock(kernel.constant_mutex);
  FERRY_ASSIGN_OR_RETURN(kernel.constant, ReadLiteral(source.value()));
  return absl::OkStatus();
}

}  // namespace tensorferry
