/* The driver's files: /dev/kfd, a render node for each card, and the topology in sysfs. */
#include "amdgpu.h"
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <xf86drm.h>

pthread_mutex_t driver_mutex = PTHREAD_MUTEX_INITIALIZER;

/* The bridge is loaded later, and has more to say. */
const char *gpucts_stand_in(void) {
  return REAL(gpucts_stand_in) ? REAL(gpucts_stand_in)() : "simulated amdgpu kernel driver: host memory, no kernels, no AMD card";
}

int card_count(void) {
  long count = setting("GPUCTS_STAND_IN_CARDS", 2);
  if (count > CARDS) not_implemented("a host with so many cards");
  return count;
}

void *next_symbol(const char *library, const char *name) {
  return dlsym(library ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : RTLD_NEXT, name);
}

/* The topology */

static const char *redirected(const char *path, char buffer[PATH_MAX]) {
  static const char topology[] = "/sys/devices/virtual/kfd/kfd/topology";
  if (strncmp(path, topology, strlen(topology))) return path;
  snprintf(buffer, PATH_MAX, "%s%s", getenv("GPUCTS_STAND_IN_TOPOLOGY"), path + strlen(topology));
  return buffer;
}

FILE *fopen(const char *path, const char *mode) { return REAL(fopen)(redirected(path, (char[PATH_MAX]){0}), mode); }
DIR *opendir(const char *path) { return REAL(opendir)(redirected(path, (char[PATH_MAX]){0})); }

/* Each device file is an empty memory file, known by its inode. A render node has its card's number. */

enum { KFD = CARDS, OTHER_FILE };
static struct { int fd; struct stat file; } devices[OTHER_FILE];
static bool forked;

static bool driver_open(void) { return devices[KFD].file.st_ino && !forked; }

static void after_fork(void) {
  forked = true;
  pthread_mutex_init(&driver_mutex, NULL);
}

static int open_device(int device) {
  LOCK_UNTIL_RETURN(driver_mutex);
  if (!devices[device].file.st_ino) {
    if (device == KFD) open_card_memory(), pthread_atfork(NULL, NULL, after_fork);
    if (fstat(devices[device].fd = memfd_create("amdgpu", MFD_CLOEXEC), &devices[device].file)) return -1;
  }
  return fcntl(devices[device].fd, F_DUPFD_CLOEXEC, 0);
}

static int device_of_fd(int fd) {
  struct stat file;
  if (!devices[KFD].file.st_ino || fstat(fd, &file)) return OTHER_FILE;
  int device = 0;
  while (device < OTHER_FILE && (devices[device].file.st_ino != file.st_ino || devices[device].file.st_dev != file.st_dev))
    device++;
  return device;
}

/* The cards beyond the count are in the topology but cannot be opened, as in a container. */
int drmOpenRender(int minor) {
  int card = minor - FIRST_RENDER_MINOR;
  return 0 <= card && card < card_count() ? open_device(card) : (errno = ENOENT, -1);
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int), minor;
  va_end(rest);
  if (!strcmp(path, "/dev/kfd")) return open_device(KFD);
  if (sscanf(path, "/dev/dri/renderD%d", &minor) == 1) return drmOpenRender(minor);
  return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

/* libdrm would look these up in sysfs. It tells two cards apart by the name. */
int drmGetNodeTypeFromFd(int fd) { return DRM_NODE_RENDER; }

char *drmGetPrimaryDeviceNameFromFd(int fd) {
  char *name;
  return asprintf(&name, "/dev/dri/card%d", device_of_fd(fd)) < 0 ? NULL : name;
}

int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  bool ours = _IOC_TYPE(request) == AMDKFD_IOCTL_BASE || _IOC_TYPE(request) == DRM_IOCTL_BASE;
  int device = ours ? device_of_fd(fd) : OTHER_FILE;
  if (device == OTHER_FILE) return syscall(SYS_ioctl, fd, request, argument);
  if (forked) return errno = EBADF, -1; /* the KFD serves only the process that opened it */
  LOCK_UNTIL_RETURN(driver_mutex);
  int error = device == KFD ? kfd_ioctl(_IOC_NR(request), argument) : drm_ioctl(device, _IOC_NR(request), argument);
  return error ? (errno = error, -1) : 0;
}

void *mmap(void *start, size_t size, int rights, int flags, int fd, off_t offset) {
  int device = flags & MAP_ANONYMOUS ? OTHER_FILE : device_of_fd(fd);
  if (device == KFD) return mmap(start, size, rights, flags | MAP_ANONYMOUS, -1, 0); /* doorbells and registers */
  if (device == OTHER_FILE && !(flags & MAP_FIXED && driver_open())) return plain_mmap(start, size, rights, flags, fd, offset);
  LOCK_UNTIL_RETURN(driver_mutex);
  if (flags & MAP_FIXED) drop_views(start, size);
  return device == OTHER_FILE ? plain_mmap(start, size, rights, flags, fd, offset) : add_view(start, size, rights, flags, offset);
}

int munmap(void *start, size_t size) {
  if (!driver_open()) return plain_munmap(start, size);
  LOCK_UNTIL_RETURN(driver_mutex);
  return drop_views(start, size), plain_munmap(start, size);
}
