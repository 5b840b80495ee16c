/* Kernels do not run, but for torch's sleep, the suite's own, and the fill that every graph capture needs. */
#include "stand_in.h"
#include <cuda_runtime_api.h>
#include <stdio.h>

#include "../../stand_in/torch_kernels.h"

enum { CYCLES_PER_CARD_NANOSECOND = 2 };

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
