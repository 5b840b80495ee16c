/* torch's sleep and its fill of contiguous memory go through HIP's real launch, as the kernels of kernels.hip. */
#include "bridge.h"

__asm__(".section .rodata; .balign 4096; code_object: .incbin \"kernels.hsaco\"; .previous");
extern const char code_object[] __attribute__((visibility("hidden")));

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
#include "../../stand_in/torch_kernels.h"

/* A ROCm build's kernels load on first use, also during a capture. */
static int find_kernel(void **kernel, const char *name) {
  static void *modules[MAX_CARDS];
  LOCK_UNTIL_RETURN(mutex);
  int device, mode = cudaStreamCaptureModeRelaxed, status = HIP(GetDevice)(&device);
  if (!status && !modules[device]) {
    HIP(ThreadExchangeStreamCaptureMode)(&mode);
    status = HIP(ModuleLoadData)(&modules[device], code_object);
    HIP(ThreadExchangeStreamCaptureMode)(&mode);
  }
  return status ?: HIP(ModuleGetFunction)(kernel, modules[device], name);
}

static cudaError_t launch(const char *name, cudaStream_t stream, uint64_t values[4]) {
  void *kernel, *arguments[] = {values, values + 1, values + 2, values + 3};
  return find_kernel(&kernel, name) ?: HIP(ModuleLaunchKernel)(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
  const char *name = name_of(stub);
  if (strstr(name, "spin_kernel")) return launch("linger", stream, (uint64_t[4]){*(int64_t *)arguments[0] * NANOSECONDS_PER_CYCLE});
  uint64_t width = fill_width(name), value = 0;
  if (!width) not_implemented(name);
  memcpy(&value, arguments[1], width);
  return launch("fill", stream, (uint64_t[4]){*(uint64_t *)arguments[2], value, width, *(int *)arguments[0]});
}
cudaError_t __cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) __attribute__((alias("cudaLaunchKernel")));
