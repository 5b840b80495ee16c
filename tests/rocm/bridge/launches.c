/* torch's sleep and its fill of contiguous memory go through HIP's real launch, as the kernels of kernels.hip. */
#include "bridge.h"

/* A slow clock, so that a sleep outlasts as many steps on a busy host as it does on a card. */
enum { NANOSECONDS_PER_CYCLE = 3 };

__asm__(".section .rodata; .balign 4096; code_object: .incbin \"kernels.hsaco\"; .previous");
extern const char code_object[] __attribute__((visibility("hidden")));

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct kernel { const void *stub; const char *name; } *kernels;
static size_t kernel_count;

/* What the compiler's code calls when a library is loaded, and around each launch. */
void **__cudaRegisterFatBinary(void *image) { return (void **)&kernels; }
void __cudaRegisterFatBinaryEnd(void **image) {}
void __cudaUnregisterFatBinary(void **image) {}
void __cudaRegisterVar(void) {}

void __cudaRegisterFunction(void **image, const void *stub, const char *symbol, const char *name) {
  LOCK_UNTIL_RETURN(mutex);
  if (kernel_count % 4096 == 0) kernels = realloc(kernels, (kernel_count + 4096) * sizeof *kernels);
  kernels[kernel_count++] = (struct kernel){stub, name};
}

static __thread CUstream configured;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, CUstream stream) { return configured = stream, 0; }
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, CUstream *stream) { return *stream = configured, 0; }
cudaError_t __cudaGetKernel(const void **kernel, const void *stub) { return *kernel = stub, 0; }

static const char *name_of(const void *stub) {
  LOCK_UNTIL_RETURN(mutex);
  for (size_t i = 0; i < kernel_count; i++)
    if (kernels[i].stub == stub) return kernels[i].name;
  return "a kernel of unknown name";
}

/* The bytes of an element, if this is a fill of contiguous memory: (int count, T value, char *target). */
static size_t fill_width(const char *name) {
  const char *functor = strstr(name, "11FillFunctorI");
  if (!functor || !(strstr(name, "vectorized_elementwise_kernel") || strstr(name, "unrolled_elementwise_kernel"))) return 0;
  char type = functor[strlen("11FillFunctorI")]; /* as C++ mangles it */
  return strchr("bah", type) ? 1 : strchr("st", type) ? 2 : strchr("ijf", type) ? 4 : strchr("lmd", type) ? 8 : 0;
}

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
