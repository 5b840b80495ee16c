/* A stand-in for the amdgpu kernel driver and its cards, beneath AMD's real HIP, HSA runtime and libdrm.
 *
 * docs/platforms.md says how to use it. One mutex guards everything.
 * - It has two gfx90a of 16 GiB, joined by XGMI. GPUCTS_STAND_IN_CARDS gives up to four, and GPUCTS_STAND_IN_MIB
 *   their capacity.
 * - Work waits behind a barrier or a sleep, and is otherwise done when its call returns.
 * - An unknown kernel, packet or ioctl aborts the process with its name.
 * - Classic IPC works by dma-buf only, as with HSA_ENABLE_IPC_MODE_LEGACY=0. */
#pragma once
#include "../../stand_in/common.h"
#include <errno.h>
#include <linux/kfd_ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* As tests/rocm/topology numbers the cards. */
enum { CARDS = 4, FIRST_GPU_ID = 1000, FIRST_RENDER_MINOR = 128 };

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

#pragma GCC visibility push(hidden)

/* files.c */
extern pthread_mutex_t driver_mutex;
int card_count(void);
void *next_symbol(const char *library, const char *name);
#define REAL_IN(library, function) \
  ({ static __typeof__(&function) real; real ?: (real = next_symbol(library, #function)); })
#define REAL(function) REAL_IN(NULL, function)
#define plain_mmap(start, size, rights, flags, fd, offset) (void *)syscall(SYS_mmap, start, size, rights, flags, fd, (off_t)(offset))
#define plain_munmap(start, size) syscall(SYS_munmap, start, size)

/* kfd.c and drm.c. An ioctl gives 0 or an errno. */
int kfd_ioctl(unsigned number, void *argument);
int drm_ioctl(int card, unsigned number, void *argument);

/* buffers.c: the memory that the driver hands out */
enum { ON_HOST = -1 };
struct buffer {
  uint32_t number; /* also its GEM handle, and part of its mmap offset */
  int card, references;
  size_t size;
  struct memory *memory; /* of a card */
  char *host;            /* or of the host */
  bool borrowed;         /* the host memory is the process's own */
  bool has_gem_handle[CARDS];
  uint64_t writes;
  struct mapping *mappings;
};
void open_card_memory(void);
size_t available_on(int card);
struct buffer *new_buffer(int card, size_t size, char *borrowed); /* NULL when there is no room */
struct buffer *numbered(uint32_t number);
void release_buffer(struct buffer *buffer);
int export_buffer(struct buffer *buffer);
struct buffer *import_buffer(int fd);
void *map_to_host(struct buffer *buffer, size_t offset, void *start, size_t size, int rights, int flags);
void read_buffer(struct buffer *buffer, size_t offset, void *target, size_t size);
void write_buffer(struct buffer *buffer, size_t offset, const void *source, size_t size);
void keep_metadata(struct buffer *buffer, void *data, size_t size, bool write);

/* views.c */
uint64_t mmap_offset(struct buffer *buffer);
void *add_view(void *start, size_t size, int rights, int flags, uint64_t offset);
void drop_views(char *start, size_t size);

/* page_tables.c: memory as a card sees it. An access without the right faults the card, and does nothing. */
enum { READABLE = 1, WRITABLE = 2 };
int map_pages(int card, struct buffer *buffer, uint64_t start, size_t size, size_t offset, int rights, bool by_gem);
int unmap_pages(int card, struct buffer *buffer, uint64_t start);
void unmap_gem_pages(int card, struct buffer *buffer);
void copy_bytes(int card, uint64_t target, uint64_t source, size_t size);
void fill_bytes(int card, uint64_t target, size_t size, const void *pattern, size_t width);
void load(int card, void *target, uint64_t source, size_t size);
void store(int card, uint64_t target, const void *source, size_t size);
void *in_host_memory(int card, uint64_t address, int right); /* for rings and signals, which need atomics */

/* events.c */
extern bool faulted;
void report_fault(int card, uint64_t address, bool read_only);
void set_event(uint32_t id);
int create_event(struct kfd_ioctl_create_event_args *wanted);
int destroy_event(uint32_t id);
int reset_event(uint32_t id);
int wait_for_events(struct kfd_ioctl_wait_events_args *wait);

/* queues.c */
struct ring {
  int card;
  bool used, copies; /* an SDMA ring counts in bytes, an AQL ring in packets */
  uint64_t start, size, *written, *read;
  uint64_t sleep_ends;
};
uint64_t nanoseconds(void);
#define CARD_CLOCK (nanoseconds() / 10)
int create_queue(int card, struct kfd_ioctl_create_queue_args *wanted);
int destroy_queue(uint32_t id);
void run_queues(void);

/* kernels.c. False while the kernel is still running. */
bool run_kernel(struct ring *ring, uint64_t code, uint64_t arguments);
#pragma GCC visibility pop
