#include "graph/ops/op_registry.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "base/limits.h"
#include "graph/ops/builtin_ops.h"

namespace tensorferry {
namespace {

// A plug-in is never unloaded, since one of its kernels may outlive the worker.
absl::Status LoadPlugin(std::string path, std::set<void*>& loaded, std::vector<Op>& ops) {
  if (path.empty()) return Invalid("its path is empty");
  // Without a slash, only the library path would be searched.
  if (path.find('/') == std::string::npos && access(path.c_str(), F_OK) == 0) path.insert(0, "./");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Invalid(Printable(dlerror()));  // NOLINT(concurrency-mt-unsafe)
  if (!loaded.insert(library).second) return absl::OkStatus();
  auto* add = reinterpret_cast<decltype(&tensorferry_ops_v1)>(dlsym(library, "tensorferry_ops_v1"));
  if (add == nullptr) return Invalid("it does not define tensorferry_ops_v1");
  try {
    add(ops);
  } catch (const std::exception& error) {
    return Invalid("it threw: ", Printable(error.what()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const OpRegistry>> OpRegistry::Load(
    std::vector<Op> ops, const std::vector<std::string>& plugins) {
  std::set<void*> loaded;
  for (const std::string& path : plugins) {
    FERRY_RETURN_IF_ERROR(
        WithContext("cannot load the plug-in " + Quoted(path), LoadPlugin(path, loaded, ops)));
  }
  FERRY_RETURN_IF_ERROR(CheckCount("ops", ops.size(), kMaxOps));
  auto registry = std::make_shared<OpRegistry>();
  for (Op& op : ops) {
    const std::string context = "the op " + Quoted(op.name);
    FERRY_RETURN_IF_ERROR(WithContext(context, registry->Add(std::move(op))));
  }
  return registry;
}

absl::Status OpRegistry::Add(Op op) {
  const v1::OpSignature signature = SignatureOf(op);
  FERRY_RETURN_IF_ERROR(CheckSignature(signature));
  const int bodies = (op.kernel ? 1 : 0) + (op.source ? 1 : 0) + (op.sink ? 1 : 0);
  if (bodies == 0) return Invalid("it has no kernel, source or sink");
  if (bodies > 1) return Invalid("it has more than one of kernel, source and sink");
  if (op.kernel ? FindBuiltin(op.name).has_value() : IsFileOp(op.name)) {
    return Invalid("a built-in op has that name");
  }
  if (!entries_.emplace(signature.name(), Entry{signature, std::move(op)}).second) {
    return Invalid("it is given twice");
  }
  return absl::OkStatus();
}

const OpRegistry::Entry* OpRegistry::Find(const std::string& name,
                                          v1::OpSignature::Kind kind) const {
  const auto found = entries_.find(name);
  const bool fits = found != entries_.end() && found->second.signature.kind() == kind;
  return fits ? &found->second : nullptr;
}

bool OpRegistry::HasSourcesOrSinks() const {
  return std::any_of(entries_.begin(), entries_.end(),
                     [](const auto& entry) { return !entry.second.op.kernel; });
}

OpSignatures OpRegistry::Signatures() const {
  OpSignatures signatures;
  for (const auto& [name, entry] : entries_) *signatures.Add() = entry.signature;
  return signatures;
}

}  // namespace tensorferry
