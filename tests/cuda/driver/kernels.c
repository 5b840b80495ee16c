/* Kernels do not run, but for torch's sleep, the suite's own, and the fill that every graph capture needs. */
#include "stand_in.h"
#include <cuda_runtime_api.h>
#include <stdio.h>

/* A slow clock, so that a sleep outlasts as many steps on a busy host as it does on a card. */
enum { NANOSECONDS_PER_CYCLE = 3, CYCLES_PER_CARD_NANOSECOND = 2 };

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
  return "of unknown name";
}

/* The bytes of an element, if this is a fill of contiguous memory: (int count, T value, char *target). */
static size_t fill_width(const char *name) {
  const char *functor = strstr(name, "11FillFunctorI");
  if (!functor || !(strstr(name, "vectorized_elementwise_kernel") || strstr(name, "unrolled_elementwise_kernel"))) return 0;
  char type = functor[strlen("11FillFunctorI")]; /* as C++ mangles it */
  return strchr("bah", type) ? 1 : strchr("st", type) ? 2 : strchr("ijf", type) ? 4 : strchr("lmd", type) ? 8 : 0;
}

static CUresult delay(CUstream stream, int64_t cycles) {
  ENTER_CONTEXT;
  return submit(resolve(stream), (struct work){DELAY, .size = cycles * NANOSECONDS_PER_CYCLE});
}

CUresult launch(const void *kernel, void **arguments, CUstream stream) {
  REQUIRE(!posing_as("no-kernels"), NO_BINARY_FOR_GPU);
  const char *name = name_of(kernel);
  size_t width = fill_width(name);
  if (width) {
    uint64_t value = 0;
    memcpy(&value, arguments[1], width);
    CUresult error = fill(*(void **)arguments[2], value, width, *(int *)arguments[0], stream);
    return error == CUDA_ERROR_INVALID_VALUE ? fault_the_card() : error;
  }
  if (strstr(name, "spin_kernel")) return delay(stream, *(int64_t *)arguments[0]);
  char what[512];
  snprintf(what, sizeof what, "cudaLaunchKernel for the kernel %s", name);
  not_implemented(what);
}

/* The one module that loads is the suite's sleep. It and its kernel belong to one device's context. */
static char modules[MAX_CARDS];

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  ENTER_CONTEXT;
  if (!strstr(image, ".entry linger(")) not_implemented("cuModuleLoadData");
  REQUIRE(!getenv("CUDA_DISABLE_PTX_JIT"), JIT_COMPILATION_DISABLED);
  return *module = (CUmodule)&modules[current], CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) { return *kernel = (CUfunction)module, CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
  REQUIRE(current >= 0, INVALID_CONTEXT);
  REQUIRE((char *)kernel == &modules[current], INVALID_HANDLE);
  return delay(stream, *(int64_t *)arguments[0] * CYCLES_PER_CARD_NANOSECOND);
}
