/* Plain allocations, their classic handles for other processes, and pinned host memory. */
#include "stand_in.h"
#include <sys/mman.h>
#include <unistd.h>

struct range *pinned; /* the owner says whether we allocated it */

struct classic_handle { off_t offset; size_t size; pid_t process; };

static CUresult map_classic(CUdeviceptr *address, size_t size, struct memory *memory, bool imported) {
  char *start = reserve(memory->size, 0, NULL);
  if (!start) return release_memory(memory), CUDA_ERROR_OUT_OF_MEMORY;
  struct handle wanted = {memory, .mappings = 1, .imported = imported, .classic = true};
  add_range(&mappings, start, size, (intptr_t)new_handle(wanted))->access[current] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return *address = (CUdeviceptr)start, CUDA_SUCCESS;
}

static struct handle *classic_at(struct range *mapping) {
  return mapping && ((struct handle *)mapping->owner)->classic ? (struct handle *)mapping->owner : NULL;
}

static CUresult unmap_classic(CUdeviceptr address, bool imported) {
  struct handle *handle = classic_at(starting_at(mappings, (char *)address));
  REQUIRE(handle && handle->imported == imported, INVALID_VALUE);
  if (handle->mappings > 1) return handle->mappings--, CUDA_SUCCESS;
  TRY(wait_for_device(imported ? current : device_of(handle->memory)));
  unmap(starting_at(mappings, (char *)address));
  return unreserve(starting_at(reservations, (char *)address)), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  ENTER_CONTEXT;
  TRY(unsafe_call());
  REQUIRE(size, INVALID_VALUE);
  struct memory *memory = size > capacity() ? NULL : new_memory(card_of[current], ROUND_UP(size, GRANULE));
  REQUIRE(memory, OUT_OF_MEMORY);
  return map_classic(address, size, memory, false);
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER_CONTEXT;
  TRY(unsafe_call());
  return address ? unmap_classic(address, false) : CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
  ENTER_CONTEXT;
  struct range *mapping = overlapping(mappings, (char *)address, 1);
  REQUIRE(mapping, NOT_FOUND);
  if (start) *start = (CUdeviceptr)mapping->start;
  if (size) *size = mapping->size;
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *result, CUdeviceptr address) {
  ENTER_CONTEXT;
  struct range *mapping = overlapping(mappings, (char *)address, 1);
  struct handle *handle = classic_at(mapping);
  REQUIRE(handle && !handle->imported, INVALID_VALUE);
  struct classic_handle *fields = memset(result, 0, sizeof *result);
  fields->offset = handle->memory->offset, fields->size = mapping->size, fields->process = getpid();
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle given, unsigned flags) {
  ENTER_CONTEXT;
  struct classic_handle fields;
  memcpy(&fields, &given, sizeof fields);
  REQUIRE(fields.process, INVALID_VALUE);
  REQUIRE(fields.process != getpid(), INVALID_CONTEXT);
  for (struct range *mapping = mappings; mapping; mapping = mapping->next) {
    struct handle *handle = classic_at(mapping);
    if (handle && handle->memory->offset == fields.offset && mapping->access[current])
      return handle->mappings++, *address = (CUdeviceptr)mapping->start, CUDA_SUCCESS;
  }
  struct memory *memory = find_memory(fields.offset);
  REQUIRE(memory, INVALID_VALUE);
  return map_classic(address, fields.size, memory, true);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ENTER_CONTEXT;
  return unmap_classic(address, true);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  ENTER_CONTEXT;
  TRY(unsafe_call());
  if (!size) return *address = NULL, CUDA_SUCCESS;
  *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(*address != MAP_FAILED, OUT_OF_MEMORY);
  return add_range(&pinned, *address, size, true), CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **address, size_t size) { return cuMemHostAlloc(address, size, 0); }

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
  ENTER_CONTEXT;
  REQUIRE(!overlapping(pinned, address, size), HOST_MEMORY_ALREADY_REGISTERED);
  return add_range(&pinned, address, size, false), CUDA_SUCCESS;
}

static CUresult unpin(void *address, bool ours) {
  ENTER_CONTEXT;
  TRY(unsafe_call());
  TRY(wait_for_device(current));
  struct range *range = starting_at(pinned, address);
  if (!range || range->owner != ours) return ours ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  if (ours) munmap(address, range->size);
  return drop_range(&pinned, range), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) { return address ? unpin(address, true) : CUDA_SUCCESS; }
CUresult cuMemHostUnregister(void *address) { return unpin(address, false); }
