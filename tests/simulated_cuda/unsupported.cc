// What UCX's CUDA modules import but can do without.

// CUDA_ERROR_NOT_SUPPORTED. Without cuda.h, the parameters need not be spelled out.
#define FERRY_UNSUPPORTED(name) \
  extern "C" __attribute__((visibility("default"))) int name() { return 801; }

FERRY_UNSUPPORTED(cuMemAllocManaged)
FERRY_UNSUPPORTED(cuMemGetAllocationPropertiesFromHandle)
FERRY_UNSUPPORTED(cuMemPoolDestroy)
FERRY_UNSUPPORTED(cuMemPoolExportPointer)
FERRY_UNSUPPORTED(cuMemPoolExportToShareableHandle)
FERRY_UNSUPPORTED(cuMemPoolImportFromShareableHandle)
FERRY_UNSUPPORTED(cuMemPoolImportPointer)
FERRY_UNSUPPORTED(cuMemPoolSetAccess)
FERRY_UNSUPPORTED(cuMemRangeGetAttribute)
FERRY_UNSUPPORTED(cuMemcpyDtoDAsync_v2)
FERRY_UNSUPPORTED(cuMemsetD8_v2)
FERRY_UNSUPPORTED(cuStreamAddCallback)
