/* A stand-in for CUDA's driver and runtime, so that a stock torch runs its real allocator without a card.
 *
 * docs/platforms.md says how to use it. One mutex guards everything. It differs from a GPU in these ways:
 * - Work with nothing ahead of it is done when its call returns, so a missing wait shows only behind a sleep.
 *   A sleep takes 3 ns a cycle, several times as long as on a GPU.
 * - An unknown kernel or function aborts the process with its name. With CUDA_DISABLE_PTX_JIT set, no PTX loads.
 * - A graph replays in the order of capture, whatever its dependencies would allow.
 * - Each plain allocation takes whole 2 MiB. A context lasts as long as its process, and its size is fixed.
 * - The pool of stream-ordered allocations keeps nothing back, and lets no peer in.
 * - There are no blocking or per-thread default streams, event timings or managed memory.
 * - Nothing that involves two GPUs has been compared with hardware.
 *
 * The hosts of GPUCTS_STAND_IN_HOST follow NVIDIA's documentation and public reports, not a comparison:
 *   exclusive     a second process's context is rejected with error 46
 *   mps           the attribute says that MPS is on, but a fault still ends only its own process
 *   mig           one slice without peers, whose processes NVML will not list
 *   no-kernels    every launch fails with error 209, as with a torch that was not built for the GPU
 *   no-peers      neither GPU reaches the other
 *   fabric        memory can be shared by fabric handles, as on a GB200
 *   late-release  a defect: unmapped memory returns only when its address range is freed or mapped again */
#pragma once
#include "../../stand_in/common.h"
#include <cuda.h>
#include <sys/types.h>

#define MIB ((size_t)1 << 20)
#define GRANULE (2 * MIB)
#define ROUND_UP(size, unit) (((size) + (unit) - 1) / (unit) * (unit))
#define REQUIRE(condition, error) do { if (!(condition)) return CUDA_ERROR_##error; } while (0)
#define TRY(call) do { CUresult failure = (call); if (failure) return failure; } while (0)

#pragma GCC visibility push(hidden)

/* devices.c. A device is numbered as this process sees it, and a card as the host does. */
extern pthread_mutex_t mutex;
extern int device_count, card_of[MAX_CARDS];
extern __thread int current; /* the device of this thread's context, or -1 */
extern CUresult fault;       /* once queued work has met bad memory, every call returns this */
extern bool peer_enabled[MAX_CARDS][MAX_CARDS];
bool posing_as(const char *host);
CUresult fault_the_card(void);
CUresult usable(void);
#define ENTER LOCK_UNTIL_RETURN(mutex); TRY(usable())
#define ENTER_CONTEXT ENTER; REQUIRE(current >= 0, INVALID_CONTEXT)
#define REQUIRE_DEVICE(device) REQUIRE(0 <= (device) && (device) < device_count, INVALID_DEVICE)

/* cards.c: the memory of the cards, which all processes of a run share. */
struct memory {
  off_t offset; /* in the file `cards`; never used again, so it also names the memory */
  size_t size;
  int card, references;
  struct memory *next;
  uint64_t writes; /* by this process */
};
extern int cards;
void open_cards(void);
size_t capacity(void);
size_t free_bytes(int card);
bool claim_card(int card, bool claim);
struct memory *new_memory(int card, size_t size); /* NULL when the card has no room */
struct memory *find_memory(off_t offset);         /* NULL when no process holds it any more */
void release_memory(struct memory *memory);
int export_memory(struct memory *memory);
struct memory *import_memory(int fd);

/* How far a stream has come, or which point of a stream an event stands for. Other processes can read it. */
struct slot { _Atomic uint64_t count; _Atomic uint32_t stream; pid_t process; };
extern struct slot *slots;
uint32_t new_slot(void);

/* virtual_memory.c and allocations.c. The owner of a mapping is a handle. */
struct handle {
  struct memory *memory;
  int references, mappings;
  bool shareable, imported, classic;
};
extern struct range *reservations, *mappings, *pinned;
struct handle *new_handle(struct handle wanted);
char *reserve(size_t size, size_t alignment, char *hint);
void unreserve(struct range *reservation);
void unmap(struct range *mapping);
int device_of(struct memory *memory);

/* streams.c */
struct mark { uint32_t stream; uint64_t count; }; /* all work of that slot's stream, up to its count-th */
struct nodes { struct work *at[16]; size_t count; }; /* of a graph */
struct work {
  enum { COPY, FILL, DELAY, WAIT } kind;
  char *target;
  const char *source;
  size_t size; /* bytes, or nanoseconds */
  int writer, reader; /* the devices whose rights count, or HOST */
  uint64_t word;      /* what a fill repeats */
  bool staged;        /* the source is our own copy */
  struct mark awaited;
  int64_t ends;
  struct nodes after; /* in a capture, its dependencies */
  struct work *next;
};
enum { HOST = -1 };
struct queue { struct work *first, *last; };
struct CUstream_st {
  int device, priority;
  struct mark submitted;
  struct queue queue;
  struct CUgraph_st *capture;
  struct nodes last_nodes; /* on which its next captured work depends */
  bool unjoined; /* it has captured work that no other stream waits for */
  struct CUstream_st *next;
};
extern CUstream streams;
CUstream resolve(CUstream stream);
void append(struct queue *queue, struct work work);
CUresult submit(CUstream stream, struct work work);
bool reached(struct mark mark);
CUresult wait_for(struct mark mark);
CUresult wait_for_device(int device);

/* copies.c */
bool has_rights(const struct work *work);
bool move_bytes(const struct work *work);
CUresult copy(void *target, const void *source, size_t size, CUstream stream, bool wait, bool by_owners);
CUresult fill(void *target, uint64_t value, size_t width, size_t count, CUstream stream);

/* graphs.c */
struct CUgraph_st {
  struct queue queue;
  uint64_t id;
  CUstream origin;
  pthread_t thread;
  CUstreamCaptureMode mode;
  bool invalid;
};
CUresult invalidate(CUgraph capture, CUresult error);
CUresult unsafe_call(void);
void add_nodes(struct nodes *nodes, const struct nodes *more);
CUresult capture_status(CUstream stream, CUstreamCaptureStatus *status, unsigned long long *id, CUgraph *graph);

/* kernels.c */
CUresult launch(const void *kernel, void **arguments, CUstream stream);
#pragma GCC visibility pop
