#include "dataplane/transport/transports.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/cord.h"

#include "base/status.h"
#include "base/text.h"
#include "dataplane/transport/host_identity.h"

namespace tensorferry {
namespace {

constexpr char kFatal[] = "tensorferry/fatal";

}  // namespace

absl::Status AsFatal(absl::Status status) {
  status.SetPayload(kFatal, absl::Cord());
  return status;
}

absl::StatusOr<Transports> Transports::Open(ProgressEngine& engine, Transport wanted,
                                            const BackendOptions& options,
                                            std::span<const RegisteredBackend> backends) {
  Transports transports;
  if (const DeviceManager* devices = options.devices) {
    transports.has_gpu_ = !devices->gpus().empty();
    transports.why_no_gpu_ =
        devices->why_no_gpu().empty() ? "there is no GPU" : devices->why_no_gpu();
  }
  const char* named = std::getenv("TENSORFERRY_BACKEND");
  const auto chosen =
      std::ranges::find(backends, named != nullptr ? named : "", &RegisteredBackend::name);
  if (named != nullptr && *named != '\0' && chosen == backends.end()) {
    return Invalid("TENSORFERRY_BACKEND=", Printable(named), " names no back end");
  }
  std::string reasons;
  bool any = false;
  for (const RegisteredBackend& backend : backends) {
    const auto of_its_kind =
        chosen != backends.end() && chosen->kind == backend.kind
            ? chosen
            : std::ranges::find(backends, backend.kind, &RegisteredBackend::kind);
    if (&*of_its_kind != &backend) continue;
    if (wanted != Transport::kAuto && wanted != backend.kind) {
      transports.entries_.push_back(
          {backend, Error(absl::StatusCode::kFailedPrecondition, "the transport is set to ",
                          Absl(NameOf(wanted)))});
      continue;
    }
    transports.entries_.push_back(
        {backend, backend.factory.always_in_clear && options.encrypt.value_or(false)
                      ? absl::FailedPreconditionError("encrypt is on, and it cannot encrypt")
                      : backend.factory.create(engine, options)});
    absl::Status status = transports.entries_.back().backend.status();
    // A device that was asked for by name and does not exist is a mistake, not a reason to fall
    // back.
    if (status.ErasePayload(kFatal) || absl::IsInvalidArgument(status)) return status;
    any |= status.ok();
    absl::StrAppend(&reasons, reasons.empty() ? "" : "; ", Absl(NameOf(backend.kind)), ": ",
                    status.message());
  }
  if (any) return transports;
  return Error(absl::StatusCode::kFailedPrecondition, "cannot use the transport ",
               Absl(NameOf(wanted)), " (", reasons, ")");
}

void Transports::Describe(v1::LinkHello& hello) const {
  *hello.mutable_host() = ThisHost();
  hello.set_has_gpu(has_gpu_);
  if (!has_gpu_) hello.set_why_no_gpu(why_no_gpu_);
  for (const Entry& entry : entries_) {
    const auto& backend = entry.backend;
    v1::BackendHello& ours = *hello.add_backends();
    ours.set_name(std::string(entry.name));
    ours.set_unavailable(Printable(Std(backend.status().message())));
    if (!backend.ok()) continue;
    ours.set_why_no_gpudirect((*backend)->capabilities().why_no_gpudirect);
  }
  Refresh(hello);
}

void Transports::Refresh(v1::LinkHello& hello) const {
  for (int i = 0; i < std::ssize(entries_); ++i) {
    if (const auto& backend = entries_[i].backend; backend.ok())
      hello.mutable_backends(i)->set_description((*backend)->Describe());
  }
}

absl::StatusOr<MemoryRegistration> Transports::Register(MutableBytes range, Gpu* gpu) const {
  std::vector<MemoryRegistration> all;
  for (const Entry& entry : entries_) {
    if (!entry.backend.ok()) continue;
    FERRY_ASSIGN_OR_RETURN(MemoryRegistration one, (*entry.backend)->Preregister(range, gpu));
    if (one) all.push_back(std::move(one));
  }
  return all.empty() ? MemoryRegistration() : MemoryRegistration([all = std::move(all)] {});
}

void Transports::BeginStopping() const {
  for (const Entry& entry : entries_) {
    if (entry.backend.ok()) (*entry.backend)->BeginStopping();
  }
}

void Transports::Stop() const {
  for (const Entry& entry : entries_) {
    if (entry.backend.ok()) (*entry.backend)->Stop();
  }
}

bool Transports::idle() const {
  return std::ranges::all_of(entries_, [](const Entry& entry) REQUIRES_ENGINE {
    return !entry.backend.ok() || (*entry.backend)->idle();
  });
}

}  // namespace tensorferry
