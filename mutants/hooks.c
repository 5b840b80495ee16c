/* Preloaded between torch and CUDA, so that a fault can replace one of these functions: see site/hooks.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

/* Each takes at most six arguments, none wider than a register. */
#define WORDS uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f
#define HOOK(name)                                                                                         \
  int (*hook_##name)(WORDS);                                                                               \
  int real_##name(WORDS) { return ((int (*)(WORDS))dlsym(RTLD_NEXT, #name))(a, b, c, d, e, f); }           \
  int name(WORDS) { return (hook_##name ?: real_##name)(a, b, c, d, e, f); }

HOOK(cuMemAddressFree)
HOOK(cuMemAddressReserve)
HOOK(cuMemCreate)
HOOK(cuMemExportToShareableHandle)
HOOK(cuMemImportFromShareableHandle)
HOOK(cuMemMap)
HOOK(cuMemRelease)
HOOK(cuMemSetAccess)
HOOK(cuMemUnmap)
HOOK(cudaDeviceSynchronize)
HOOK(cudaEventQuery)
HOOK(cudaEventRecord)
HOOK(cudaEventSynchronize)
HOOK(cudaFree)
HOOK(cudaFreeHost)
HOOK(cudaGraphLaunch)
HOOK(cudaHostAlloc)
HOOK(cudaHostRegister)
HOOK(cudaHostUnregister)
HOOK(cudaIpcCloseMemHandle)
HOOK(cudaMalloc)
HOOK(cudaMemcpyAsync)
HOOK(cudaStreamSynchronize)
HOOK(cudaStreamWaitEvent)
