// `publish` and `fetch`. A model's tensors are an ordinary publication, which programs can fetch in
// any layout. Its `meta` has the files' metadata and the name of a second publication, which holds
// the files' headers and the folder's other files.

#include <filesystem>

#include "absl/strings/str_format.h"

#include "base/clock.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_fetch.h"
#include "formats/model_files.h"
#include "formats/tensor_file.h"

namespace tensorferry {
namespace {

constexpr std::string_view kFilesPrefix = "tensorferry-files-";
constexpr char kFolder[] = "folder";
// Appended to a file's name for its header. Hidden files are never published, so nothing clashes.
constexpr std::string_view kHeaderSuffix = "/.header";
// Python decodes a `meta` that starts with this.
constexpr std::string_view kJsonMark("\0ferry:json:", 12);
// How long to go on serving the files. `fetch` asks for them just after the tensors, but a program
// seldom asks at all.
constexpr absl::Duration kWaitForFiles = absl::Seconds(3);
constexpr Nanos kPauseForReader = std::chrono::milliseconds(100);
constexpr absl::Duration kDrain = absl::Seconds(10);

std::string NameFromPath(const std::string& path) {
  std::error_code error;
  std::filesystem::path full = std::filesystem::absolute(path, error).lexically_normal();
  if (!full.has_filename()) full = full.parent_path();
  return FormatOfPath(full.native()) ? full.stem() : full.filename();
}

absl::StatusOr<Worker> StartWorker(WorkerOptions options, const char* job) {
  constexpr uint64_t kTasks = 1'000'000'000;
  if (options.name.empty()) options.name = absl::StrCat(job, "/", RandomId() % kTasks);
  return Worker::Start(options);
}

std::string Describe(const Model& model) {
  const size_t count = model.tensors.size();
  return absl::StrCat(count, count == 1 ? " tensor, " : " tensors, ",
                      FormatByteSize(model.TensorBytes()));
}

std::string MakeMeta(const std::string& files_name, const Metadata& metadata) {
  nlohmann::json meta = {{"files", files_name}, {"metadata", metadata}};
  // Programs then read the metadata from the headers.
  if (kJsonMark.size() + meta.dump().size() > kMaxPublishedMetaSize) meta["metadata"] = nullptr;
  return std::string(kJsonMark) + meta.dump();
}

// The name of the second publication, or nullopt if the tensors did not come from files.
std::optional<std::string> FilesNameIn(std::string_view meta) {
  if (!meta.starts_with(kJsonMark)) return std::nullopt;
  const auto root =
      nlohmann::json::parse(meta.substr(kJsonMark.size()), nullptr, /*allow_exceptions=*/false);
  const auto name = root.find("files");
  if (name == root.end() || !name->is_string() ||
      !name->get<std::string>().starts_with(kFilesPrefix))
    return std::nullopt;
  return name->get<std::string>();
}

// All of a model but its tensors. An empty folder's name ends in a slash.
ShardGroup FilesOf(const Model& model) {
  ShardGroup files;
  const auto add = [&](std::string name, std::string_view bytes) {
    files.emplace_back(std::move(name), TensorView(static_cast<const void*>(bytes.data()),
                                                   DType::kUInt8, {std::ssize(bytes)}));
  };
  for (const auto& [path, header] : model.headers) add(path + std::string(kHeaderSuffix), header);
  for (const auto& [path, bytes] : model.other_files) add(path, bytes);
  for (const std::string& path : model.empty_folders) add(path + "/", "");
  return files;
}

// The file whose header has that name in the second publication, or nullopt if it is no header.
std::optional<std::string> FileOfHeader(const std::string& name) {
  if (!name.ends_with(kHeaderSuffix)) return std::nullopt;
  return name.substr(0, name.size() - kHeaderSuffix.size());
}

Model ModelOf(const Fetched& tensors, const Fetched& files) {
  Model model{.is_folder = files.meta == kFolder};
  for (const auto& [name, tensor] : tensors.tensors)
    model.tensors.emplace_back(name, tensor.view());
  for (const auto& [name, file] : files.tensors) {
    const std::string_view bytes(file.data<char>(), file.view().byte_size());
    if (const std::optional<std::string> weights = FileOfHeader(name)) {
      model.headers[*weights] = bytes;
    } else if (name.ends_with('/')) {
      model.empty_folders.insert(name.substr(0, name.size() - 1));
    } else {
      model.other_files[name] = bytes;
    }
  }
  return model;
}

// It outlasts a reader that leaves, since a user may run an interrupted `fetch` again.
absl::Status AwaitReaders(const Publication& tensors, int readers, const WaitLimit& wait_limit) {
  while (true) {
    absl::Status status =
        tensors.WaitFetched(readers, {TimeUntil(wait_limit.deadline), wait_limit.cancel});
    if (!absl::IsUnavailable(status) || !wait_limit.Pause(kPauseForReader)) return status;
  }
}

// Until it is interrupted, or `readers` workers have fetched the version.
absl::Status Serve(const Publication& tensors, const std::optional<Publication>& files,
                   std::optional<int> readers, absl::Duration timeout, Console& console) {
  const std::stop_token& interrupt = console.interrupt();
  absl::Status status = readers
                            ? AwaitReaders(tensors, *readers, {After(timeout), interrupt})
                            : tensors.WaitFetched(INT_MAX, {absl::InfiniteDuration(), interrupt});
  if (status.ok() && files) files->WaitFetched(*readers, {kWaitForFiles, interrupt}).IgnoreError();
  const CallOptions drain{interrupt.stop_requested() ? std::optional(kDrain) : std::nullopt};
  tensors.Retire(drain);
  if (files) files->Retire(drain);
  return interrupt.stop_requested() && !readers ? absl::OkStatus() : status;
}

absl::Status Publish(const ModelTransfer& transfer, const WorkerOptions& options,
                     Console& console) {
  FERRY_ASSIGN_OR_RETURN(const LoadedModel loaded, LoadModel(transfer.path));
  const Model& model = loaded.model;
  const std::string name = transfer.name.empty() ? NameFromPath(transfer.path) : transfer.name;
  const int64_t version = transfer.version.value_or(0);
  FERRY_ASSIGN_OR_RETURN(Worker worker, StartWorker(options, "publish"));
  FERRY_ASSIGN_OR_RETURN(Session session,
                         worker.Join(transfer.session, {.cancel = console.interrupt()}));

  const std::string files_name = absl::StrCat(Absl(kFilesPrefix), absl::Hex(RandomId()));
  FERRY_ASSIGN_OR_RETURN(
      const Publication files,
      session.Publish(
          files_name, FilesOf(model),
          {.meta = model.is_folder ? kFolder : "", .cancel = console.interrupt(), .copy = false}));
  FERRY_ASSIGN_OR_RETURN(
      const Publication tensors,
      session.Publish(name, ShardGroup(model.tensors.begin(), model.tensors.end()),
                      {.version = version,
                       .meta = MakeMeta(files_name, loaded.metadata),
                       .cancel = console.interrupt(),
                       .copy = false}));
  std::vector<std::string> left_out = loaded.left_out;
  for (std::string& file : left_out) file = Printable(file);
  console.Report(
      absl::StrCat("published ", Quoted(name), " version ", version, ": ", Describe(model),
                   left_out.empty() ? "" : "; left out: ", ListNames(left_out)),
      {{"name", name},
       {"version", version},
       {"tensors", model.tensors.size()},
       {"bytes", model.TensorBytes()},
       {"left_out", loaded.left_out}});
  return Serve(tensors, files, transfer.readers, options.timeout, console);
}

// Fetches a model's two publications, and reuses what an earlier fetch left at the path.
class ModelFetcher {
 public:
  ModelFetcher(Session& session, const ModelTransfer& transfer, std::stop_token interrupt)
      : session_(session),
        path_(transfer.path),
        fetch_{.name = transfer.name,
               .version = transfer.version,
               .serve = transfer.serve || transfer.readers,
               .show_progress = true,
               .interrupt = std::move(interrupt)} {}

  absl::StatusOr<Fetched> FetchTensors() {
    std::error_code error;
    if (std::filesystem::is_empty(path_, error) || error) return FetchWhole(session_, fetch_);
    return FetchChanges(session_, fetch_, [this](const VersionInfo& info, const TensorGroup& out) {
      return ReadEarlier(info, out);
    });
  }

  absl::StatusOr<Fetched> FetchFiles(const std::string& name) {
    const ModelFetch fetch{
        .name = name, .version = 0, .serve = fetch_.serve, .interrupt = fetch_.interrupt};
    if (name != earlier_files_name_) earlier_files_.clear();
    absl::StatusOr<Fetched> files = earlier_files_.empty()
                                        ? FetchWhole(session_, fetch)
                                        : FetchInto(session_, fetch, earlier_files_);
    if (!absl::IsAborted(files.status())) return files;
    return absl::AbortedError(
        "its tensors are still served, but nobody has the rest of its files any longer; publish it "
        "again");
  }

 private:
  // It reads the other files now too: after the tensors, a publisher waits only kWaitForFiles.
  absl::StatusOr<bool> ReadEarlier(const VersionInfo& info, const TensorGroup& out) {
    earlier_files_.clear();
    const std::optional<std::string> files_name = FilesNameIn(info.meta);
    if (!files_name) return ReadEarlierTensors(path_, {kDefaultModelFile}, out, fetch_.interrupt);
    const absl::StatusOr<VersionInfo> files =
        session_.Inspect(*files_name, 0, {.cancel = fetch_.interrupt});
    if (absl::IsAborted(files.status())) return false;  // FetchFiles reports it, if it matters.
    if (!files.ok()) return files.status();

    std::vector<std::string> weights;
    for (const PublishedTensor& each : files->tensors) {
      if (const std::optional<std::string> file = FileOfHeader(each.name)) weights.push_back(*file);
    }
    const bool found = ReadEarlierTensors(path_, weights, out, fetch_.interrupt);
    earlier_files_name_ = *files_name;
    earlier_files_ = AllocateZeros(*files);
    if (!ReadEarlierFiles()) earlier_files_.clear();
    return found;
  }

  bool ReadEarlierFiles() const {
    bool found = false;
    for (const auto& [name, file] : earlier_files_) {
      if (fetch_.interrupt.stop_requested()) break;
      const MutableBytes bytes(file.data<std::byte>(), file.view().byte_size());
      if (ReadEarlierFile(path_, FileOfHeader(name).value_or(name), bytes)) found = true;
    }
    return found;
  }

  Session& session_;
  const std::string path_;
  const ModelFetch fetch_;
  std::string earlier_files_name_;  // The second publication that `earlier_files_` fits.
  OwnedTensors earlier_files_;
};

absl::Status Fetch(const ModelTransfer& transfer, const WorkerOptions& options, Console& console) {
  FERRY_RETURN_IF_ERROR(WithContext(Printable(transfer.path), CheckModelPath(transfer.path)));
  FERRY_ASSIGN_OR_RETURN(Worker worker, StartWorker(options, "fetch"));
  FERRY_ASSIGN_OR_RETURN(Session session,
                         worker.Join(transfer.session, {.cancel = console.interrupt()}));
  const Instant start = Now();
  ModelFetcher fetcher(session, transfer, console.interrupt());
  FERRY_ASSIGN_OR_RETURN(const Fetched tensors, fetcher.FetchTensors());
  Fetched files;
  if (const std::optional<std::string> files_name = FilesNameIn(tensors.meta)) {
    FERRY_ASSIGN_OR_RETURN(files, fetcher.FetchFiles(*files_name));
  }

  const Model model = ModelOf(tensors, files);
  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> paths, StoreModel(model, transfer.path));
  const double seconds = std::chrono::duration<double>(Now() - start).count();
  const uint64_t received = tensors.bytes_received + files.bytes_received;
  uint64_t whole = model.TensorBytes();
  for (const auto& [name, file] : files.tensors) whole += file.view().byte_size();
  const std::string saving = received < whole ? "; received only " + FormatByteSize(received) : "";
  console.Report(
      absl::StrFormat("fetched %s version %d into %s: %s, in %.2f s%s", Quoted(transfer.name),
                      tensors.version, Printable(transfer.path), Describe(model), seconds, saving),
      {{"name", transfer.name},
       {"version", tensors.version},
       {"files", paths},
       {"tensors", model.tensors.size()},
       {"bytes", model.TensorBytes()},
       {"bytes_received", received},
       {"seconds", seconds}});
  if (!tensors.publication) return absl::OkStatus();
  return Serve(*tensors.publication, files.publication, transfer.readers, options.timeout, console);
}

}  // namespace

absl::Status PublishModel(const ModelTransfer& transfer, const WorkerOptions& options,
                          Console& console) {
  return WithContext("cannot publish " + Printable(transfer.path),
                     Publish(transfer, options, console));
}

absl::Status FetchModel(const ModelTransfer& transfer, const WorkerOptions& options,
                        Console& console) {
  return WithContext("cannot fetch " + Quoted(transfer.name), Fetch(transfer, options, console));
}

}  // namespace tensorferry
