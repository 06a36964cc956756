// The names of the statuses that this driver gives.
#include "api/call.h"

namespace sim {
namespace {

struct Status {
  CUresult code;
  const char* name;
  const char* text;
};

#define STATUS(code, text) {code, #code, text}
constexpr Status kStatuses[] = {
    STATUS(CUDA_SUCCESS, "no error"),
    STATUS(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    STATUS(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    STATUS(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    STATUS(CUDA_ERROR_DEINITIALIZED, "driver shutting down"),
    STATUS(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    STATUS(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    STATUS(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    STATUS(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    STATUS(CUDA_ERROR_INVALID_PTX, "a PTX JIT compilation failed"),
    STATUS(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    STATUS(CUDA_ERROR_ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    STATUS(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    STATUS(CUDA_ERROR_NOT_READY, "device not ready"),
    STATUS(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    STATUS(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    STATUS(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    STATUS(CUDA_ERROR_LAUNCH_FAILED, "unspecified launch failure"),
    STATUS(CUDA_ERROR_NOT_PERMITTED, "operation not permitted"),
    STATUS(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
           "operation not permitted when stream is capturing"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_MERGE, "operation would merge separate captures"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "capture was not begun in this stream"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "capturing stream has unjoined work"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "dependency on uncaptured work"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
           "the legacy stream would depend on a capturing stream"),
    STATUS(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capturing stream"),
    STATUS(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "capture was begun by another thread"),
    STATUS(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, "the graph update was not performed"),
    STATUS(CUDA_ERROR_UNKNOWN, "unknown error"),
};
#undef STATUS

const Status& describe(CUresult code) {
  for (const Status& status : kStatuses) {
    if (status.code == code) return status;
  }
  throw Error{CUDA_ERROR_INVALID_VALUE};
}

}  // namespace

SIM_CALL(cuGetErrorName, kNothing, error, pStr) {
  out(pStr) = nullptr;
  *pStr = describe(error).name;
}

SIM_CALL(cuGetErrorString, kNothing, error, pStr) {
  out(pStr) = nullptr;
  *pStr = describe(error).text;
}

}  // namespace sim
