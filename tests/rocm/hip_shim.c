/* A thin layer over the real HIP runtime that poses as another release. Every other call falls through.
 *
 *   GPUCTS_SHIM_VERSION  what hipRuntimeGetVersion answers, such as 70125424 for 7.1.0. From 6.4 to 7.14,
 *                        SetAccess checks its size as those releases do
 *   GPUCTS_SHIM_FD       how an import takes its fd: "pointer" (as the real one does), "value",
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

const char *gpucts_stand_in(void) { return "HIP shim that poses as another release, over a simulated HSA layer"; }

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

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *handle, void *os_handle,
                                           hipMemAllocationHandleType type) {
  if (takes_fd("ignored")) {
    hipMemAllocationProp properties = {.type = hipMemAllocationTypePinned, .location = {hipMemLocationTypeDevice, 0}};
    return REAL(hipMemCreate)(handle, 4096, &properties, 0);
  }
  int fd = (int)(uintptr_t)os_handle;
  if (takes_fd("value, else crash") && (uintptr_t)os_handle > INT_MAX) abort();
  return REAL(hipMemImportFromShareableHandle)(handle, takes_fd("pointer") ? os_handle : &fd, type);
}

/* HIP keeps a reservation's mappings in the order of their records' addresses, which is as good as random. */
struct range { char *start; size_t size; long rank; struct range *next; };
static struct range *reservations, *mappings;

static hipError_t remember(hipError_t status, struct range **list, void *start, size_t size) {
  if (status) return status;
  struct range *range = malloc(sizeof *range);
  *range = (struct range){start, size, random()};
  while (*list && (*list)->rank < range->rank) list = &(*list)->next;
  range->next = *list;
  *list = range;
  return hipSuccess;
}

static hipError_t forget(hipError_t status, struct range **list, void *start) {
  while (*list && (*list)->start != start) list = &(*list)->next;
  struct range *range = *list;
  if (status || !range) return status;
  *list = range->next;
  free(range);
  return hipSuccess;
}

static int holds(struct range *range, char *address) {
  return range->start <= address && address < range->start + range->size;
}

hipError_t hipMemAddressReserve(void **start, size_t size, size_t alignment, void *hint, unsigned long long flags) {
  hipError_t status = REAL(hipMemAddressReserve)(start, size, alignment, hint, flags);
  return remember(status, &reservations, *start, size);
}

hipError_t hipMemAddressFree(void *start, size_t size) {
  return forget(REAL(hipMemAddressFree)(start, size), &reservations, start);
}

hipError_t hipMemMap(void *start, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags) {
  return remember(REAL(hipMemMap)(start, size, offset, handle, flags), &mappings, start, size);
}

hipError_t hipMemUnmap(void *start, size_t size) { return forget(REAL(hipMemUnmap)(start, size), &mappings, start); }

hipError_t hipMemSetAccess(void *start, size_t size, const hipMemAccessDesc *rights, size_t count) {
  struct range *reservation = reservations;
  while (reservation && !holds(reservation, start)) reservation = reservation->next;
  if (reservation && posed_version() >= 60400000 && posed_version() < 71500000) {
    size_t total = 0;
    for (struct range *mapping = mappings; mapping && total < size; mapping = mapping->next)
      if (holds(reservation, mapping->start)) total += mapping->size;
    if (total != size) return hipErrorInvalidValue;
  }
  return REAL(hipMemSetAccess)(start, size, rights, count);
}
