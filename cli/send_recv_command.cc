// `send` and `recv`. A file crosses byte for byte, checked at both ends:
//
//   "header"  sender to receiver: the header, with the file's size and an id as metadata
//   "data"    sender to receiver: the rest in slices, with the id as their step
//   "stored"  receiver to sender: the file has its name and is on disk
//
// An end that fails aborts its session, which tells the other why.

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "formats/input_file.h"
#include "formats/output_file.h"

namespace tensorferry {
namespace {

constexpr uint64_t kSliceSize = 4 << 20;
// The disk works on one while the others move.
constexpr size_t kSlicesInFlight = 3;

struct FileInfo {
  uint64_t file_size = 0;
  int64_t id = 0;
};

// Divides the part of a file after its header into slices, which share a ring of buffers.
class SliceBuffers {
 public:
  SliceBuffers(uint64_t start, uint64_t end)
      : start_(start), size_(end - start), memory_(std::min(size_, kSliceSize * kSlicesInFlight)) {}

  uint64_t count() const { return (size_ + kSliceSize - 1) / kSliceSize; }
  uint64_t offset(uint64_t slice) const { return start_ + slice * kSliceSize; }
  MutableBytes bytes(uint64_t slice) {
    return std::span(memory_).subspan(slice % kSlicesInFlight * kSliceSize,
                                      std::min(kSliceSize, size_ - slice * kSliceSize));
  }
  TensorView view(uint64_t slice) {
    return {static_cast<void*>(bytes(slice).data()), DType::kUInt8, {std::ssize(bytes(slice))}};
  }

 private:
  const uint64_t start_;
  const uint64_t size_;
  std::vector<std::byte> memory_;
};

// What `send` and `recv` have in common: joining, retrying and reporting.
class FileEndpoint {
 public:
  explicit FileEndpoint(const FileTransfer& transfer) : transfer_(transfer) {}
  virtual ~FileEndpoint() = default;

  absl::Status Run(WorkerOptions options, Console& console) {
    options.eager_limit = 0;  // A header that was sent has then reached a waiting `recv`.
    FERRY_ASSIGN_OR_RETURN(Worker worker, Worker::Start(options));
    const std::stop_callback stop(console.interrupt(), [&] { worker.Stop(); });
    FERRY_ASSIGN_OR_RETURN(Session session,
                           JoinPeer(worker, {After(options.timeout), console.interrupt()}));
    const Instant start = Now();
    const absl::StatusOr<Path> path = session.PathTo(transfer_.peer);
    absl::Status status = path.ok() ? TransferData(session) : path.status();
    if (status.ok()) {
      Report(*path, std::chrono::duration<double>(Now() - start).count(), console);
    } else {
      session.Abort(status);
    }
    return status;
  }

 protected:
  virtual absl::Status TransferHeader(Session& session, absl::Duration timeout) = 0;
  virtual absl::Status TransferData(Session& session) = 0;
  virtual const char* verb() const = 0;

  const FileTransfer& transfer_;
  FileInfo info_;
  TensorFile contents_;

 private:
  // The peer's name may still belong to an earlier run, which is leaving or was killed a moment
  // ago. Joining anew forgets that run.
  absl::StatusOr<Session> JoinPeer(Worker& worker, const WaitLimit& wait_limit) {
    constexpr int kMaxTries = 40;
    absl::Status first;  // Later failures may only echo the other end's tries.
    for (int tries = 1;; ++tries) {
      FERRY_ASSIGN_OR_RETURN(Session session, worker.Join(transfer_.session));
      absl::Status status = TransferHeader(
          session,
          wait_limit.deadline == kNever
              ? absl::InfiniteDuration()
              : absl::Ceil(absl::FromChrono(wait_limit.deadline - Now()), absl::Milliseconds(100)));
      if (status.ok()) return session;
      const bool transient = absl::IsUnavailable(status) || absl::IsAborted(status);
      first.Update(status);
      if (transient) session.Abort(first);
      if (transient && tries < kMaxTries && wait_limit.Pause(std::chrono::milliseconds(200)))
        continue;
      if (status == first) return status;
      return WithMessage(status,
                         absl::StrCat(status.message(), "; the first try: ", first.message()));
    }
  }

  void Report(const Path& path, double seconds, Console& console) const {
    const size_t count = contents_.tensors.size();
    console.Report(
        absl::StrFormat("%s %s: %d tensor%s, %s, in %.2f s over %s", verb(),
                        Printable(transfer_.path), count, count == 1 ? "" : "s",
                        FormatByteSize(info_.file_size), seconds, Absl(NameOf(path.transport))),
        {{"file", transfer_.path},
         {"peer", transfer_.peer},
         {"tensors", count},
         {"bytes", info_.file_size},
         {"seconds", seconds},
         {"transport", NameOf(path.transport)},
         {"encrypted", path.encrypted},
         {"fallback_reason", path.fallback_reason}});
  }
};

class FileSender : public FileEndpoint {
 public:
  FileSender(const FileTransfer& transfer, InputFile file)
      : FileEndpoint(transfer), file_(std::move(file)) {
    info_ = {file_.size(), static_cast<int64_t>(RandomId())};
    contents_ = file_.contents();
  }

 private:
  absl::Status TransferHeader(Session& session, absl::Duration timeout) override {
    const std::string& header = file_.header();
    return session
        .Send("header",
              TensorView(static_cast<const void*>(header.data()), DType::kUInt8,
                         {std::ssize(header)}),
              {.to = transfer_.peer,
               .meta = absl::StrCat(info_.file_size, " ", info_.id),
               .timeout = timeout})
        .Wait();
  }

  absl::Status TransferData(Session& session) override {
    SliceBuffers slices(file_.header().size(), file_.size());
    ProgressBar bar(file_.size());
    bar.Advance(file_.header().size());
    std::array<Future<void>, kSlicesInFlight> sends;
    for (uint64_t i = 0; i < slices.count() + kSlicesInFlight; ++i) {
      Future<void>& send = sends[i % kSlicesInFlight];
      if (i >= kSlicesInFlight) {
        FERRY_RETURN_IF_ERROR(send.Wait());
        bar.Advance(slices.bytes(i - kSlicesInFlight).size());
      }
      if (i >= slices.count()) continue;
      FERRY_RETURN_IF_ERROR(file_.Read(slices.offset(i), slices.bytes(i)));
      send = session.Send("data", slices.view(i), {.to = transfer_.peer, .step = info_.id});
    }
    return session.Recv("stored", {.source = transfer_.peer, .step = info_.id}).Wait().status();
  }

  const char* verb() const override { return "sent"; }

  const InputFile file_;
};

class FileReceiver : public FileEndpoint {
 public:
  FileReceiver(const FileTransfer& transfer, std::unique_ptr<OutputFile> file)
      : FileEndpoint(transfer), file_(std::move(file)) {}

 private:
  absl::Status TransferHeader(Session& session, absl::Duration timeout) override {
    FERRY_ASSIGN_OR_RETURN(
        header_, session.Recv("header", {.source = transfer_.peer, .timeout = timeout}).Wait());
    return absl::OkStatus();
  }

  absl::Status Accept(std::string_view header) {
    const std::pair<absl::string_view, absl::string_view> meta = absl::StrSplit(header_.meta, ' ');
    if (!absl::SimpleAtoi(meta.first, &info_.file_size) ||
        !absl::SimpleAtoi(meta.second, &info_.id)) {
      return Invalid(header_.source, " is not running `tensorferry send`");
    }
    FERRY_ASSIGN_OR_RETURN(contents_, ParseHeader(header, info_.file_size));
    if (FormatOfPath(transfer_.path).value_or(contents_.format) != contents_.format) {
      return Invalid("a ", Absl(ExtensionOf(contents_.format)),
                     " file is being sent, and `recv` does not convert it to ",
                     Quoted(transfer_.path), "; give it that extension");
    }
    FERRY_RETURN_IF_ERROR(file_->Reserve(info_.file_size));
    return file_->Append(std::as_bytes(std::span(header)));
  }

  absl::Status TransferData(Session& session) override {
    const std::string_view header(header_.tensor.data<char>(),
                                  header_.is_group ? 0 : header_.tensor.view().byte_size());
    FERRY_RETURN_IF_ERROR(Accept(header));
    SliceBuffers slices(header.size(), info_.file_size);
    ProgressBar bar(info_.file_size);
    bar.Advance(header.size());
    std::array<Future<Message>, kSlicesInFlight> receives;
    for (uint64_t i = 0; i < slices.count() + kSlicesInFlight; ++i) {
      Future<Message>& receive = receives[i % kSlicesInFlight];
      if (i >= kSlicesInFlight) {
        FERRY_RETURN_IF_ERROR(receive.Wait().status());
        FERRY_RETURN_IF_ERROR(file_->Append(slices.bytes(i - kSlicesInFlight)));
        bar.Advance(slices.bytes(i - kSlicesInFlight).size());
      }
      if (i >= slices.count()) continue;
      receive = session.Recv("data", slices.view(i), {.source = transfer_.peer, .step = info_.id});
    }
    FERRY_RETURN_IF_ERROR(file_->Commit());
    // The file is whole, whether or not the sender still listens.
    session.Send("stored", TensorGroup(), {.to = transfer_.peer, .step = info_.id})
        .Wait()
        .IgnoreError();
    return absl::OkStatus();
  }

  const char* verb() const override { return "received"; }

  const std::unique_ptr<OutputFile> file_;
  Message header_;
};

}  // namespace

absl::Status SendFile(const FileTransfer& transfer, const WorkerOptions& options,
                      Console& console) {
  absl::StatusOr<InputFile> file = InputFile::Open(transfer.path);
  const std::string context = "cannot send " + Printable(transfer.path);
  if (!file.ok()) return WithContext(context, file.status());
  FileSender sender(transfer, *std::move(file));
  return WithContext(context, sender.Run(options, console));
}

absl::Status ReceiveFile(const FileTransfer& transfer, const WorkerOptions& options,
                         Console& console) {
  absl::StatusOr<std::unique_ptr<OutputFile>> file = OutputFile::Create(transfer.path);
  const std::string context = "cannot receive " + Printable(transfer.path);
  if (!file.ok()) return WithContext(context, file.status());
  FileReceiver receiver(transfer, *std::move(file));
  return WithContext(context, receiver.Run(options, console));
}

}  // namespace tensorferry
