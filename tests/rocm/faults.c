/* Faults of the kernel driver, preloaded between AMD's runtime and the stand-in. mutants/faults/rocm.py lists them.
 *
 * They are in C because the runtime's own threads make ioctls too, and must not wait for Python's lock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libdrm/amdgpu_drm.h>
#include <linux/kfd_ioctl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

enum { PAGE = 4096 };

static bool planted(const char *name) { return strstr(getenv("GPUCTS_FAULT") ?: "", name); }

static int real(int fd, unsigned long request, void *argument) {
  static int (*next)(int, unsigned long, ...);
  if (!next) next = dlsym(RTLD_NEXT, "ioctl");
  return next(fd, request, argument);
}

/* The first page comes last, so that every access still lands in the buffer. */
static int rotated(int fd, unsigned long request, struct drm_amdgpu_gem_va wanted) {
  struct drm_amdgpu_gem_va last = wanted;
  wanted.offset_in_bo = PAGE, wanted.map_size -= PAGE;
  last.va_address += wanted.map_size, last.map_size = PAGE;
  if (wanted.operation == AMDGPU_VA_OP_UNMAP) return real(fd, request, &last), real(fd, request, &wanted);
  return real(fd, request, &wanted) ?: real(fd, request, &last);
}

int ioctl(int fd, unsigned long request, ...) {
  static bool has_imported;
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  struct drm_amdgpu_gem_va *mapping = argument;
  bool maps = _IOC_TYPE(request) == DRM_IOCTL_BASE && _IOC_NR(request) == _IOC_NR(DRM_IOCTL_AMDGPU_GEM_VA);
  bool unmaps = request == DRM_IOCTL_GEM_CLOSE || (maps && mapping->operation == AMDGPU_VA_OP_UNMAP);

  has_imported |= request == AMDKFD_IOC_IMPORT_DMABUF;
  if (has_imported && maps && mapping->map_size > PAGE && planted(":wrong_chunk_offset")) return rotated(fd, request, *mapping);
  if (unmaps && planted(":unmap_is_ignored")) return 0;
  if (request == AMDKFD_IOC_FREE_MEMORY_OF_GPU && planted(":freed_memory_is_kept")) return 0;
  if (request == AMDKFD_IOC_EXPORT_DMABUF && planted(":export_leaks_an_fd")) real(fd, request, argument);
  return real(fd, request, argument);
}
