/* The thirteen virtual memory calls. Where cuda.h leaves the outcome open, it is that of an H100. */
#include "stand_in.h"
#include <sys/mman.h>

/* A card takes address space in such pieces, and lets a mapping run on to the end of the last. */
#define PIECE (32 * MIB)

struct range *reservations, *mappings;
static struct range *handles; /* each at its number */
static struct range *lingering; /* unmapped, with the memory that a "late-release" driver still holds there */
enum { FABRIC = 8 };            /* older headers lack it */

static void stop_lingering(char *start, size_t size) {
  for (struct range *old; (old = overlapping(lingering, start, size)); drop_range(&lingering, old))
    release_memory((struct memory *)old->owner);
}

char *reserve(size_t size, size_t alignment, char *hint) {
  size_t taken = ROUND_UP(size, PIECE), spare = alignment > GRANULE ? alignment : GRANULE;
  char *space = taken < size ? MAP_FAILED : empty_space(hint, taken + spare, 0);
  if (space == MAP_FAILED) return NULL;
  char *start = (char *)ROUND_UP((uintptr_t)space, spare);
  munmap(space, start - space);
  munmap(start + taken, space + spare - start);
  return add_range(&reservations, start, size, 0)->start;
}

void unreserve(struct range *reservation) {
  stop_lingering(reservation->start, reservation->size);
  munmap(reservation->start, ROUND_UP(reservation->size, PIECE));
  drop_range(&reservations, reservation);
}

struct handle *new_handle(struct handle wanted) { return memcpy(malloc(sizeof wanted), &wanted, sizeof wanted); }

static struct range *entry_of(struct handle *handle) {
  struct range *entry = handles;
  while (entry && entry->owner != (intptr_t)handle) entry = entry->next;
  return entry;
}

static CUresult hand_out(CUmemGenericAllocationHandle *number, struct handle wanted) {
  static uintptr_t last;
  add_range(&handles, (char *)(uintptr_t)(*number = ++last), 1, (intptr_t)new_handle(wanted));
  return CUDA_SUCCESS;
}

static struct handle *live_handle(CUmemGenericAllocationHandle number) {
  struct range *entry = starting_at(handles, (char *)number);
  return entry && ((struct handle *)entry->owner)->references ? (struct handle *)entry->owner : NULL;
}

static void free_if_unused(struct handle *handle) {
  if (handle->references || handle->mappings) return;
  if (!handle->classic) drop_range(&handles, entry_of(handle));
  release_memory(handle->memory);
  free(handle);
}

void unmap(struct range *mapping) {
  struct handle *handle = (struct handle *)mapping->owner;
  if (posing_as("late-release")) {
    handle->memory->references++;
    add_range(&lingering, mapping->start, mapping->size, (intptr_t)handle->memory);
  }
  drop_range(&mappings, mapping);
  handle->mappings--;
  free_if_unused(handle);
}

int device_of(struct memory *memory) {
  int device = device_count - 1;
  while (device >= 0 && card_of[device] != memory->card) device--;
  return device;
}

/* The mapping at an address, unless it is the driver's own for a plain allocation. */
static struct range *mapped_at(CUdeviceptr address) {
  struct range *mapping = overlapping(mappings, (char *)address, 1);
  return mapping && !((struct handle *)mapping->owner)->classic ? mapping : NULL;
}

static CUresult check_location(const CUmemLocation *location) {
  if (location->type > CU_MEM_LOCATION_TYPE_DEVICE) not_implemented("virtual memory on the host");
  REQUIRE(location->type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
  REQUIRE_DEVICE(location->id);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *wanted,
                                       CUmemAllocationGranularity_flags option) {
  ENTER;
  return *size = GRANULE, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  ENTER;
  REQUIRE(size && !(size % GRANULE) && !(hint % GRANULE) && !(alignment & (alignment - 1)) && !flags, INVALID_VALUE);
  REQUIRE(!alignment || !(hint % alignment), INVALID_VALUE);
  REQUIRE(!hint || hint + size <= 1ull << 47, OUT_OF_MEMORY); // the driver looks for room only above a hint
  REQUIRE(*start = (CUdeviceptr)reserve(size, alignment, (char *)hint), OUT_OF_MEMORY);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  ENTER;
  struct range *reservation = starting_at(reservations, (char *)start);
  REQUIRE(reservation && reservation->size == size && !overlapping(mappings, (char *)start, size), INVALID_VALUE);
  return unreserve(reservation), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *number, size_t size, const CUmemAllocationProp *wanted,
                     unsigned long long flags) {
  ENTER;
  TRY(check_location(&wanted->location));
  REQUIRE(size && !(size % GRANULE) && wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED && !flags, INVALID_VALUE);
  REQUIRE(wanted->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || posing_as("fabric"), NOT_PERMITTED);
  struct memory *memory = new_memory(card_of[wanted->location.id], size);
  REQUIRE(memory, OUT_OF_MEMORY);
  return hand_out(number, (struct handle){memory, .references = 1, .shareable = wanted->requestedHandleTypes});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle number) {
  ENTER;
  struct handle *handle = live_handle(number);
  REQUIRE(handle, INVALID_VALUE);
  handle->references--;
  return free_if_unused(handle), CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle number,
                  unsigned long long flags) {
  ENTER;
  char *start = (char *)address;
  struct handle *handle = live_handle(number);
  struct range *home = overlapping(reservations, start, 1);
  REQUIRE(handle && home && size && !(address % GRANULE) && !(size % GRANULE) && !flags, INVALID_VALUE);
  REQUIRE(!offset && size == handle->memory->size, NOT_SUPPORTED);
  REQUIRE(start + size <= home->start + ROUND_UP(home->size, PIECE) && !overlapping(mappings, start, size), INVALID_VALUE);
  stop_lingering(start, size);
  add_range(&mappings, start, size, (intptr_t)handle);
  return handle->mappings++, CUDA_SUCCESS;
}

/* It does not wait for queued work, which then faults. */
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  ENTER;
  char *start = (char *)address;
  REQUIRE(size && !(address % GRANULE) && !(size % GRANULE) && overlapping(reservations, start, 1), INVALID_VALUE);
  struct range *first = overlapping(mappings, start, 1), *last = overlapping(mappings, start + size - 1, 1);
  REQUIRE(!first || (first->start == start && mapped_at(address)), INVALID_VALUE);
  REQUIRE(!last || last->start + last->size == start + size, INVALID_VALUE);
  for (struct range *mapping; (mapping = overlapping(mappings, start, size));) unmap(mapping);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *rights, size_t count) {
  ENTER;
  REQUIRE(size && count && mapped_at(address) && tiled(mappings, (char *)address, size), INVALID_VALUE);
  for (size_t i = 0; i < count; i++) TRY(check_location(&rights[i].location));
  for (CUdeviceptr end = address + size; address < end; address += mapped_at(address)->size)
    for (size_t i = 0; i < count; i++) mapped_at(address)->access[rights[i].location.id] = rights[i].flags;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address) {
  ENTER;
  TRY(check_location(location));
  struct range *mapping = overlapping(mappings, (char *)address, 1);
  REQUIRE(mapping, INVALID_VALUE);
  return *flags = mapping->access[location->id], CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle number, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  ENTER;
  struct handle *handle = live_handle(number);
  REQUIRE(handle && handle->shareable && !handle->imported, INVALID_VALUE);
  if ((int)type == FABRIC && posing_as("fabric")) { /* 64 bytes, which name the memory and do not hold it */
    memset(fd, 0x7f, 64);
    return ((off_t *)fd)[1] = handle->memory->offset, CUDA_SUCCESS;
  }
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags, INVALID_VALUE);
  REQUIRE((*(int *)fd = export_memory(handle->memory)) >= 0, OPERATING_SYSTEM);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *number, void *fd, CUmemAllocationHandleType type) {
  ENTER;
  bool by_fabric = (int)type == FABRIC && posing_as("fabric");
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || by_fabric, NOT_SUPPORTED);
  struct memory *memory = by_fabric ? find_memory(((off_t *)fd)[1]) : import_memory((intptr_t)fd);
  REQUIRE(memory, UNKNOWN);
  return hand_out(number, (struct handle){memory, .references = 1, .shareable = true, .imported = true});
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *number, void *address) {
  ENTER;
  struct range *mapping = mapped_at((CUdeviceptr)address);
  REQUIRE(mapping, INVALID_VALUE);
  struct handle *handle = (struct handle *)mapping->owner;
  handle->references++;
  return *number = (uintptr_t)entry_of(handle)->start, CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *found, CUmemGenericAllocationHandle number) {
  ENTER;
  struct handle *handle = live_handle(number);
  REQUIRE(handle, INVALID_VALUE);
  CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device_of(handle->memory)};
  *found = (CUmemAllocationProp){CU_MEM_ALLOCATION_TYPE_PINNED, handle->shareable, location};
  return CUDA_SUCCESS;
}
