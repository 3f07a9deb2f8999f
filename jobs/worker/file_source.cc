// Makes elements of a .safetensors or .npy file.

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

#include "base/limits.h"
#include "base/status.h"
#include "formats/input_file.h"
#include "formats/tensor_file.h"
#include "jobs/worker/file_ops.h"
#include "tensor/dtype.h"

namespace tensorferry {
namespace {

struct Rows {
  int64_t start;
  int64_t stop;
};

// A stop beyond the end is the end, as in a slice. A start beyond it is an error.
absl::StatusOr<Rows> RangeOf(const Task& task, int64_t count, const char* what) {
  if (task.start <= count) return Rows{task.start, std::min(task.stop, count)};
  return Invalid("the task starts at ", task.start, ", but the file has ", count, " ", what);
}

void SwapBytes(const Tensor& tensor) {
  const bool complex = tensor.dtype() >= DType::kComplex32 && tensor.dtype() <= DType::kComplex256;
  const size_t width = SizeOf(tensor.dtype()) / (complex ? 2 : 1);
  char* bytes = tensor.data<char>();
  for (size_t at = 0; at < tensor.view().byte_size(); at += width) {
    std::reverse(bytes + at, bytes + at + width);
  }
}

bool IsStructure(const StoredTensor& stored) {
  return stored.name.ends_with(kStructureSuffix) && stored.name.find('/') == std::string::npos;
}

class FileSource {
 public:
  FileSource(const FileOpEnv& env, SourceContext& context, InputFile file)
      : env_(env), context_(context), file_(std::move(file)) {}

  absl::Status Run(const Batching& batching) {
    for (const StoredTensor& stored : tensors()) {
      if (stored.dtype) continue;
      return Invalid(is_npy() ? "the array has elements that are not numbers of a known type"
                              : "a tensor is F6, or F4 with an odd last dimension, for which "
                                "programs have no dtype");
    }
    // Trailing bytes may be further arrays, which a job must not skip silently.
    if (is_npy() && tensors()[0].offset + tensors()[0].size < file_.size())
      return Invalid("the file has bytes after its array; store one array in each file");
    const auto& metadata = file_.contents().metadata;
    if (const auto count = metadata.find(kElementCountKey); count != metadata.end()) {
      if (batching.rows)
        return Invalid("a job wrote it in whole elements, which cannot be batched");
      return EmitStoredElements(count->second);
    }
    const Task& task = context_.task();
    if (!batching.rows && task.start == 0 && task.stop == Task::kEnd) return EmitRows(std::nullopt);

    FERRY_ASSIGN_OR_RETURN(const int64_t count, CountRows());
    FERRY_ASSIGN_OR_RETURN(const Rows range, RangeOf(task, count, "rows"));
    for (int64_t row = range.start; row < range.stop;) {
      const int64_t rows = std::min(batching.rows.value_or(count), range.stop - row);
      if (batching.drop_last && rows < batching.rows) break;
      FERRY_RETURN_IF_ERROR(EmitRows(Rows{row, row + rows}));
      row += rows;
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<StoredTensor>& tensors() const { return file_.contents().tensors; }
  bool is_npy() const { return file_.contents().format == FileFormat::kNpy; }

  absl::StatusOr<int64_t> CountRows() const {
    if (tensors().empty()) return 0;
    const StoredTensor& first = tensors()[0];
    for (const StoredTensor& stored : tensors()) {
      if (stored.shape.empty()) {
        return Invalid(is_npy() ? "the array" : "a tensor", " is a scalar, with no rows");
      }
      if (stored.shape[0] != first.shape[0])
        return Invalid("its tensors have different numbers of rows");
    }
    return first.shape[0];
  }

  absl::Status EmitRows(std::optional<Rows> rows) {
    TensorGroup group;
    for (const StoredTensor& stored : tensors()) {
      FERRY_ASSIGN_OR_RETURN(TensorView view, Load(stored, rows));
      group.emplace_back(stored.name, std::move(view));
    }
    return Emit(group, /*lone=*/is_npy());
  }

  absl::Status EmitStoredElements(const std::string& count_text) {
    int32_t count = 0;
    if (!absl::SimpleAtoi(count_text, &count) || count < 0) {
      return Invalid("its ", kElementCountKey, " is not a count");
    }
    std::multimap<int64_t, const StoredTensor*> by_element;
    for (const StoredTensor& stored : tensors()) {
      int64_t element = 0;
      const std::string number = stored.name.substr(0, stored.name.find('/'));
      if (!absl::SimpleAtoi(
              IsStructure(stored) ? absl::StripSuffix(number, kStructureSuffix) : number,
              &element) ||
          element < 0 || element >= count) {
        return Invalid("a tensor belongs to none of the elements that its ", kElementCountKey,
                       " counts");
      }
      by_element.emplace(element, &stored);
    }
    FERRY_ASSIGN_OR_RETURN(const Rows range, RangeOf(context_.task(), count, "elements"));
    for (int64_t element = range.start; element < range.stop; ++element) {
      TensorGroup group;
      std::string structure;
      bool lone = false;
      for (auto [next, end] = by_element.equal_range(element); next != end; ++next) {
        if (IsStructure(*next->second)) {
          FERRY_ASSIGN_OR_RETURN(structure, ReadStructure(*next->second));
          continue;
        }
        const size_t slash = next->second->name.find('/');
        lone = group.empty() && slash == std::string::npos;
        FERRY_ASSIGN_OR_RETURN(TensorView view, Load(*next->second, std::nullopt));
        group.emplace_back(next->second->name.substr(slash + 1), std::move(view));
      }
      FERRY_RETURN_IF_ERROR(Emit(group, lone, structure));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> ReadStructure(const StoredTensor& stored) const {
    FERRY_RETURN_IF_ERROR(CheckSize("an element's structure", stored.size, kMaxStructureSize));
    std::string structure(stored.size, '\0');
    FERRY_RETURN_IF_ERROR(file_.Read(
        stored.offset, {reinterpret_cast<std::byte*>(structure.data()), structure.size()}));
    return structure;
  }

  absl::Status Emit(const TensorGroup& group, bool lone, const std::string& structure = {}) {
    absl::Status status = lone && structure.empty()
                              ? context_.Emit(group[0].second)
                              : context_.EmitNested(group, structure, nullptr);
    held_.clear();
    held_bytes_ = 0;
    return status;
  }

  // Valid until the next Emit.
  absl::StatusOr<TensorView> Load(const StoredTensor& stored, std::optional<Rows> rows) {
    Dims shape = stored.shape;
    if (rows) shape[0] = rows->stop - rows->start;
    if (!stored.column_major) {
      const uint64_t skipped = rows ? stored.size / stored.shape[0] * rows->start : 0;
      FERRY_ASSIGN_OR_RETURN(const Tensor tensor, Read(stored, shape, skipped));
      return held_.emplace_back(tensor).view();
    }
    // Each row is spread over the whole file.
    if (!column_major_) {
      FERRY_ASSIGN_OR_RETURN(column_major_, Read(stored, stored.shape, 0));
    }
    TensorView view = column_major_->view();
    if (rows) view.data = static_cast<char*>(view.data) + rows->start * SizeOf(view.dtype);
    int64_t stride = 1;
    for (int64_t extent : stored.shape)
      view.strides.push_back(std::exchange(stride, stride * extent));
    view.shape = shape;
    return view;
  }

  absl::StatusOr<Tensor> Read(const StoredTensor& stored, const Dims& shape, uint64_t skipped) {
    FERRY_ASSIGN_OR_RETURN(const uint64_t size, CheckedByteSize(SizeOf(*stored.dtype), shape));
    FERRY_RETURN_IF_ERROR(CheckTaskMemory(held_bytes_ += size, env_.allocation_limit));
    FERRY_ASSIGN_OR_RETURN(
        Tensor tensor,
        env_.host.Allocate(*stored.dtype, shape, is_npy() ? Origin::kNumPy : Origin::kOther));
    FERRY_RETURN_IF_ERROR(file_.Read(stored.offset + skipped, {tensor.data<std::byte>(), size}));
    if (stored.big_endian) SwapBytes(tensor);
    return tensor;
  }

  const FileOpEnv& env_;
  SourceContext& context_;
  const InputFile file_;
  std::vector<Tensor> held_;
  uint64_t held_bytes_ = 0;
  std::optional<Tensor> column_major_;  // A Fortran-order .npy file's whole array.
};

}  // namespace

absl::Status ReadTensorFile(const FileOpEnv& env, SourceContext& context) {
  FERRY_ASSIGN_OR_RETURN(const Batching batching, Batching::From(context.args()));
  FERRY_RETURN_IF_ERROR(env.dirs.Check(context.task().name));
  absl::StatusOr<InputFile> file = InputFile::Open(context.task().name);
  if (!file.ok()) return Redacted(file.status());
  return FileSource(env, context, *std::move(file)).Run(batching);
}

}  // namespace tensorferry
