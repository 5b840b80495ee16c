/* The hsa_amd_vmem calls, as hsa_ext_amd.h specifies them. Access rights are recorded, not enforced. */
#include "stand_in.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* HIP files handles among addresses, so each needs a range too. Its owner is an fd, as is a mapping's. */
static struct range *reservations, *handles, *mappings;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static hsa_status_t drop(struct range **list, struct range *range) {
  if (range->owner >= 0) close(range->owner);
  drop_range(list, range);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_vmem_address_reserve(void **start, size_t size, uint64_t wanted, uint64_t flags) {
  LOCK_UNTIL_RETURN(mutex);
  void *space = empty_space((void *)wanted, size, 0);
  if (space == MAP_FAILED) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  add_range(&reservations, *start = space, size, -1);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_vmem_address_free(void *start, size_t size) {
  LOCK_UNTIL_RETURN(mutex);
  struct range *reservation = starting_at(reservations, start);
  if (!reservation) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  if (reservation->size != size) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  if (overlapping(mappings, start, size)) return HSA_STATUS_ERROR_RESOURCE_FREE;
  munmap(start, size);
  return drop(&reservations, reservation);
}

static hsa_status_t add_handle(int fd, size_t size, hsa_amd_vmem_alloc_handle_t *handle) {
  LOCK_UNTIL_RETURN(mutex);
  if (fd < 0) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  add_range(&handles, empty_space(NULL, size, 0), size, fd);
  handle->handle = (uint64_t)handles->start;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_vmem_handle_create(hsa_amd_memory_pool_t pool, size_t size, hsa_amd_memory_type_t type,
                                        uint64_t flags, hsa_amd_vmem_alloc_handle_t *handle) {
  if (!size || size % GRANULE) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  return add_handle(open_memory(pool_owner(pool), size), size, handle);
}

hsa_status_t hsa_amd_vmem_handle_release(hsa_amd_vmem_alloc_handle_t handle) {
  LOCK_UNTIL_RETURN(mutex);
  struct range *memory = starting_at(handles, (char *)handle.handle);
  if (!memory) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  munmap(memory->start, memory->size);
  return drop(&handles, memory);
}

hsa_status_t hsa_amd_vmem_export_shareable_handle(int *fd, hsa_amd_vmem_alloc_handle_t handle, uint64_t flags) {
  LOCK_UNTIL_RETURN(mutex);
  struct range *memory = starting_at(handles, (char *)handle.handle);
  if (!memory) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  *fd = fcntl(memory->owner, F_DUPFD_CLOEXEC, 0);
  return *fd < 0 ? HSA_STATUS_ERROR_OUT_OF_RESOURCES : HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_vmem_import_shareable_handle(int fd, hsa_amd_vmem_alloc_handle_t *handle) {
  struct stat file;
  bool is_memory = fcntl(fd, F_GET_SEALS) >= 0 && !fstat(fd, &file) && file.st_size;
  if (!is_memory) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  return add_handle(fcntl(fd, F_DUPFD_CLOEXEC, 0), file.st_size, handle);
}

hsa_status_t hsa_amd_vmem_map(void *address, size_t size, size_t offset, hsa_amd_vmem_alloc_handle_t handle,
                              uint64_t flags) {
  LOCK_UNTIL_RETURN(mutex);
  char *start = address;
  struct range *memory = starting_at(handles, (char *)handle.handle);
  struct range *reservation = overlapping(reservations, start, 1);
  bool fits = reservation && start + size <= reservation->start + reservation->size;
  if (!memory || size != memory->size || offset || (uintptr_t)start % GRANULE || !fits ||
      overlapping(mappings, start, size))
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  int fd = fcntl(memory->owner, F_DUPFD_CLOEXEC, 0);
  if (fd < 0) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  add_range(&mappings, mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0), size, fd);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_vmem_unmap(void *start, size_t size) {
  LOCK_UNTIL_RETURN(mutex);
  struct range *mapping = starting_at(mappings, start);
  if (!mapping) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  if (mapping->size != size) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  empty_space(start, size, MAP_FIXED);
  return drop(&mappings, mapping);
}

hsa_status_t hsa_amd_vmem_set_access(void *address, size_t size, const hsa_amd_memory_access_desc_t *rights,
                                     size_t count) {
  LOCK_UNTIL_RETURN(mutex);
  if (!tiled(mappings, address, size)) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  struct range *mapping;
  for (char *start = address; start < (char *)address + size; start += mapping->size) {
    mapping = starting_at(mappings, start);
    for (size_t i = 0; i < count; i++) mapping->access[agent_number(rights[i].agent_handle)] = rights[i].permissions;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_vmem_get_access(void *address, hsa_access_permission_t *access, hsa_agent_t agent) {
  LOCK_UNTIL_RETURN(mutex);
  struct range *mapping = overlapping(mappings, address, 1);
  /* AMD's layer also counts the first byte past a mapping as part of it, which our cases must allow for. */
  if (!mapping) mapping = overlapping(mappings, (char *)address - 1, 1);
  if (!mapping) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  *access = mapping->access[agent_number(agent)];
  return HSA_STATUS_SUCCESS;
}
