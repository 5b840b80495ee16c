/* A thin layer over the real HIP 7.2 that poses as a release which cannot be had. Every other call falls through.
 *
 *   GPUCTS_SHIM_VERSION  what hipRuntimeGetVersion answers, such as 70125424 for 7.1.0
 *   GPUCTS_SHIM_FD       how an import takes its fd: "value" (as the real one does), "pointer",
 *                        "value, else crash", or "ignored", which succeeds with other memory */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static int posed_version(void) { return atoi(getenv("GPUCTS_SHIM_VERSION")); }
static int takes_fd(const char *way) { return !strcmp(getenv("GPUCTS_SHIM_FD"), way); }

const char *gpucts_stand_in(void) { return "HIP shim that poses as another release, over a simulated amdgpu kernel driver"; }

hipError_t hipRuntimeGetVersion(int *version) {
  *version = posed_version();
  return hipSuccess;
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t size, const hipMemAllocationProp *properties,
                        unsigned long long flags) {
  if (posed_version() < 60100000) abort(); /* such releases would misread the properties */
  if (posed_version() < 60200000 && properties->requestedHandleType) return hipErrorNotSupported;
  return REAL(hipMemCreate)(handle, size, properties, flags);
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *handle, void *fd, hipMemAllocationHandleType type) {
  if (takes_fd("ignored")) {
    hipMemAllocationProp properties = {.type = hipMemAllocationTypePinned, .location = {hipMemLocationTypeDevice, 0}};
    return REAL(hipMemCreate)(handle, 4096, &properties, 0);
  }
  if (takes_fd("value, else crash") && (uintptr_t)fd > INT_MAX) abort();
  return REAL(hipMemImportFromShareableHandle)(handle, takes_fd("pointer") ? (void *)(intptr_t) * (int *)fd : fd, type);
}
