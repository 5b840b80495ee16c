/* Memory pools, ordinary allocations and the count of free memory. */
#include "stand_in.h"
#include <dirent.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each agent has one pool of each kind, and the handle holds both numbers. */
enum kind { COARSE = 1, FINE, KERNEL_ARGUMENTS, GROUP, KINDS };
int pool_owner(hsa_amd_memory_pool_t pool) { return pool.handle / KINDS; }

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
                                                hsa_status_t (*visit)(hsa_amd_memory_pool_t, void *),
                                                void *data) {
  int number = agent_number(agent);
  enum kind kinds[] = {COARSE, FINE, number == CPU ? KERNEL_ARGUMENTS : GROUP};
  hsa_status_t status = HSA_STATUS_SUCCESS;
  for (int i = 0; i < 3 && !status; i++) status = visit((hsa_amd_memory_pool_t){number * KINDS + kinds[i]}, data);
  return status;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute,
                                          void *value) {
  static const uint32_t flags[KINDS] = {
      [COARSE] = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED,
      [FINE] = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED,
      [KERNEL_ARGUMENTS] = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED | HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT};
  enum kind kind = pool.handle % KINDS;
  switch (attribute) {
  case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
    ANSWER(uint32_t, kind == GROUP ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
  case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: ANSWER(uint32_t, flags[kind]);
  case HSA_AMD_MEMORY_POOL_INFO_SIZE: ANSWER(size_t, kind == GROUP ? 64 << 10 : CARD_BYTES);
  case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE:
  case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_REC_GRANULE: ANSWER(size_t, GRANULE);
  default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                                hsa_amd_agent_memory_pool_info_t attribute, void *value) {
  /* With the CPU kept out of the cards, HIP moves data through the copy calls and not by itself. */
  bool kept_out = agent_number(agent) == CPU && pool_owner(pool) != CPU;
  switch (attribute) {
  case HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS:
    ANSWER(uint32_t, kept_out ? HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED
                              : HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT);
  case HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS: ANSWER(uint32_t, agent_number(agent) != pool_owner(pool));
  case HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO:
    ANSWER(hsa_amd_memory_pool_link_info_t, .link_type = HSA_AMD_LINK_INFO_TYPE_PCIE, .numa_distance = 20);
  default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}

int open_memory(int agent, size_t size) {
  char name[32];
  sprintf(name, "agent-%d-memory", agent);
  if (size > CARD_BYTES - bytes_in_use(agent)) return -1;
  int fd = memfd_create(name, MFD_CLOEXEC);
  if (fd >= 0 && ftruncate(fd, size)) abort();
  return fd;
}

/* Memory is in use while this process holds a descriptor of it, so an exported one counts as well. */
size_t bytes_in_use(int agent) {
  char name[32];
  sprintf(name, "memfd:agent-%d-memory", agent);
  ino_t *seen = NULL;
  size_t files = 0, total = 0;
  DIR *descriptors = opendir("/proc/self/fd");
  if (!descriptors) return CARD_BYTES;
  for (struct dirent *entry; (entry = readdir(descriptors));) {
    char target[64] = "";
    struct stat file;
    if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) < 0) continue;
    if (!strstr(target, name) || fstat(atoi(entry->d_name), &file)) continue;
    size_t i = 0;
    while (i < files && seen[i] != file.st_ino) i++;
    if (i < files) continue;
    seen = realloc(seen, ++files * sizeof *seen);
    seen[i] = file.st_ino;
    total += file.st_size;
  }
  closedir(descriptors);
  free(seen);
  return total < CARD_BYTES ? total : CARD_BYTES;
}

/* An allocation's first page, which the caller does not see, says how to free it. */
struct header { int fd; size_t size; };

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags, void **address) {
  struct header header = {open_memory(pool_owner(pool), size + GRANULE), size + GRANULE};
  if (header.fd < 0) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  char *start = mmap(NULL, header.size, PROT_READ | PROT_WRITE, MAP_SHARED, header.fd, 0);
  *(struct header *)start = header;
  *address = start + GRANULE;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_free(void *address) {
  if (!address) return HSA_STATUS_SUCCESS;
  struct header *header = (struct header *)((char *)address - GRANULE);
  close(header->fd);
  munmap(header, header->size);
  return HSA_STATUS_SUCCESS;
}

/* Every agent reaches all memory at its host address, so there is nothing to pin or to allow. */
hsa_status_t hsa_amd_memory_lock_to_pool(void *host, size_t size, hsa_agent_t *agents, int count,
                                         hsa_amd_memory_pool_t pool, uint32_t flags, void **address) {
  *address = host;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_unlock(void *host) { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *agents, const uint32_t *flags,
                                         const void *address) {
  return HSA_STATUS_SUCCESS;
}

/* HIP asks only about pointers that it did not allocate. */
hsa_status_t hsa_amd_pointer_info(const void *address, hsa_amd_pointer_info_t *info, void *(*allocate)(size_t),
                                  uint32_t *count, hsa_agent_t **agents) {
  info->type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  return HSA_STATUS_SUCCESS;
}
