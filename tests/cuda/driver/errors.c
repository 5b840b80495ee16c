/* The names and texts of the errors that the stand-in gives. */
#include "stand_in.h"

#define ERROR(driver, runtime, text) {CUDA_ERROR_##driver, "CUDA_ERROR_" #driver, "cudaError" #runtime, text}
static const struct error { CUresult code; const char *in_driver, *in_runtime, *text; } errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "cudaSuccess", "no error"},
    ERROR(INVALID_VALUE, InvalidValue, "invalid argument"),
    ERROR(OUT_OF_MEMORY, MemoryAllocation, "out of memory"),
    ERROR(NOT_INITIALIZED, InitializationError, "initialization error"),
    ERROR(DEVICE_UNAVAILABLE, DevicesUnavailable, "CUDA-capable device(s) is/are busy or unavailable"),
    ERROR(NO_DEVICE, NoDevice, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, InvalidDevice, "invalid device ordinal"),
    ERROR(INVALID_CONTEXT, DeviceUninitialized, "invalid device context"),
    ERROR(NO_BINARY_FOR_GPU, NoKernelImageForDevice, "no kernel image is available for execution on the device"),
    ERROR(PEER_ACCESS_UNSUPPORTED, PeerAccessUnsupported, "peer access is not supported between these two devices"),
    ERROR(OPERATING_SYSTEM, OperatingSystem, "OS call failed or operation not supported on this OS"),
    ERROR(INVALID_HANDLE, InvalidResourceHandle, "invalid resource handle"),
    ERROR(ILLEGAL_STATE, IllegalState, "the operation cannot be performed in the present state"),
    ERROR(NOT_FOUND, SymbolNotFound, "named symbol not found"),
    ERROR(NOT_READY, NotReady, "device not ready"),
    ERROR(ILLEGAL_ADDRESS, IllegalAddress, "an illegal memory access was encountered"),
    ERROR(PEER_ACCESS_ALREADY_ENABLED, PeerAccessAlreadyEnabled, "peer access is already enabled"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED, HostMemoryAlreadyRegistered, "part or all of the requested memory range is already mapped"),
    ERROR(HOST_MEMORY_NOT_REGISTERED, HostMemoryNotRegistered, "pointer does not correspond to a registered memory region"),
    ERROR(NOT_PERMITTED, NotPermitted, "operation not permitted"),
    ERROR(NOT_SUPPORTED, NotSupported, "operation not supported"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, StreamCaptureUnsupported, "operation not permitted when stream is capturing"),
    ERROR(STREAM_CAPTURE_INVALIDATED, StreamCaptureInvalidated, "operation failed due to a previous error during capture"),
    ERROR(STREAM_CAPTURE_MERGE, StreamCaptureMerge, "operation would result in a merge of separate capture sequences"),
    ERROR(STREAM_CAPTURE_UNMATCHED, StreamCaptureUnmatched, "capture was not ended in the same stream as it began"),
    ERROR(STREAM_CAPTURE_UNJOINED, StreamCaptureUnjoined, "capturing stream has unjoined work"),
    ERROR(STREAM_CAPTURE_ISOLATION, StreamCaptureIsolation, "dependency created on uncaptured work in another stream"),
    ERROR(CAPTURED_EVENT, CapturedEvent, "operation not permitted on an event last recorded in a capturing stream"),
    ERROR(STREAM_CAPTURE_WRONG_THREAD, StreamCaptureWrongThread, "attempt to terminate a thread-local capture sequence from another thread"),
    ERROR(UNKNOWN, Unknown, "unknown error"),
};

static const struct error *look_up(CUresult code) {
  const struct error *error = errors;
  while (error->code != code && error->code != CUDA_ERROR_UNKNOWN) error++;
  return error;
}

CUresult cuGetErrorName(CUresult code, const char **name) { return *name = look_up(code)->in_driver, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult code, const char **text) { return *text = look_up(code)->text, CUDA_SUCCESS; }
const char *cudaGetErrorName(CUresult code) { return look_up(code)->in_runtime; }
const char *cudaGetErrorString(CUresult code) { return look_up(code)->text; }

#if CUDA_VERSION >= 12090
/* The stand-in keeps no log beside its error codes. */
CUresult cuLogsRegisterCallback(CUlogsCallback listener, void *data, CUlogsCallbackHandle *handle) { return CUDA_SUCCESS; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) { return CUDA_SUCCESS; }
#endif
