// Capturing graphs. Captured work is dropped: only what spoils a capture is simulated.

#include <utility>

#include "tests/simulated_cuda/state.h"

namespace tensorferry::simulated {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <typename Conflicts>
CUresult Spoil(Conflicts conflicts) {
  CUresult result = CUDA_SUCCESS;
  for (CUstream_st& stream : Streams()) {
    if (stream.capture == CU_STREAM_CAPTURE_STATUS_NONE || !conflicts(stream)) continue;
    stream.capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return result;
}

}  // namespace

CUresult CheckUnsafeCall() {
  return Spoil([](const CUstream_st& stream) {
    if (stream.capturer == std::this_thread::get_id()) {
      return thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
             stream.capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           stream.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

CUresult CheckNoCapture(CUstream only) {
  return Spoil([only](const CUstream_st& stream) {
    return only != nullptr ? &stream == only : stream.context == Current();
  });
}

}  // namespace tensorferry::simulated

using namespace tensorferry::simulated;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(thread_mode, *mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const auto lock = Lock();
  OwnStream(stream)->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  stream->capture_mode = mode;
  stream->capturer = std::this_thread::get_id();
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const auto lock = Lock();
  *graph = nullptr;
  return std::exchange(stream->capture, CU_STREAM_CAPTURE_STATUS_NONE) ==
                 CU_STREAM_CAPTURE_STATUS_ACTIVE
             ? CUDA_SUCCESS
             : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const auto lock = LockForQuery();
  return *status = OwnStream(stream)->capture, CUDA_SUCCESS;
}
