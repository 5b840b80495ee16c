/* The cards' engines: they read AQL packets from compute rings, and SDMA packets from copy rings. */
#include "amdgpu.h"
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <signal.h>
#include <time.h>

static struct ring rings[256];
static uint32_t ring_count;

uint64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* AQL */

static int64_t value_of(int card, hsa_signal_t signal) {
  amd_signal_t *inside = signal.handle ? in_host_memory(card, signal.handle, READABLE) : NULL;
  return inside ? __atomic_load_n(&inside->value, __ATOMIC_ACQUIRE) : 0;
}

static bool barrier_passed(int card, hsa_barrier_and_packet_t *barrier) {
  for (size_t i = 0; i < LENGTH(barrier->dep_signal); i++)
    if (value_of(card, barrier->dep_signal[i])) return false;
  return true;
}

static bool value_reached(int card, hsa_amd_barrier_value_packet_t *barrier) {
  if (!barrier->signal.handle) return true;
  int64_t value = value_of(card, barrier->signal) & barrier->mask;
  switch (barrier->cond) {
  case HSA_SIGNAL_CONDITION_EQ: return value == barrier->value;
  case HSA_SIGNAL_CONDITION_NE: return value != barrier->value;
  case HSA_SIGNAL_CONDITION_LT: return value < barrier->value;
  default: return value >= barrier->value;
  }
}

static void complete(int card, hsa_signal_t signal) {
  amd_signal_t *inside = in_host_memory(card, signal.handle, WRITABLE);
  uint32_t event = inside->event_mailbox_ptr ? inside->event_id : 0; /* its owner may free it once it is done */
  inside->start_ts = inside->end_ts = CARD_CLOCK;
  __atomic_sub_fetch(&inside->value, 1, __ATOMIC_SEQ_CST);
  set_event(event);
}

static bool run_aql_packet(struct ring *ring) {
  union {
    hsa_kernel_dispatch_packet_t kernel;
    hsa_barrier_and_packet_t barrier;
    hsa_amd_barrier_value_packet_t vendor;
  } *packet = in_host_memory(ring->card, ring->start + *ring->read * sizeof *packet % ring->size, READABLE);
  bool done;
  switch ((uint8_t)__atomic_load_n(&packet->barrier.header, __ATOMIC_ACQUIRE)) {
  case HSA_PACKET_TYPE_INVALID: return false; /* it is still being written */
  case HSA_PACKET_TYPE_BARRIER_AND: done = barrier_passed(ring->card, &packet->barrier); break;
  case HSA_PACKET_TYPE_KERNEL_DISPATCH:
    done = run_kernel(ring, packet->kernel.kernel_object, (uint64_t)packet->kernel.kernarg_address);
    break;
  case HSA_PACKET_TYPE_VENDOR_SPECIFIC: /* the other kind flushes caches, and there are none */
    done = packet->vendor.header.AmdFormat != HSA_AMD_PACKET_TYPE_BARRIER_VALUE || value_reached(ring->card, &packet->vendor);
    break;
  default: not_implemented("this kind of AQL packet");
  }
  if (!done || faulted) return false;
  hsa_signal_t signal = packet->barrier.completion_signal;
  packet->barrier.header = HSA_PACKET_TYPE_INVALID;
  __atomic_add_fetch(ring->read, 1, __ATOMIC_SEQ_CST);
  if (signal.handle) complete(ring->card, signal);
  return true;
}

/* SDMA */

enum { NOP = 0, COPY = 1, FENCE = 5, TRAP = 6, POLL = 8, ATOMIC_ADD = 10, TIMESTAMP = 13 };
enum { COUNT_MASK = 0x3fffffff, EVENT_MASK = 0xfffffff };

static uint64_t wide(const uint32_t *words) { return (uint64_t)words[1] << 32 | words[0]; }

/* The packet's length in words, or 0 while it waits. */
static int run_sdma_words(int card, const uint32_t *words) {
  uint32_t polled;
  switch ((uint8_t)words[0]) {
  case NOP: return 1 + (words[0] >> 16 & 0x3fff);
  case COPY:
    if ((uint8_t)(words[0] >> 8)) not_implemented("a rectangular copy");
    return copy_bytes(card, wide(words + 5), wide(words + 3), (words[1] & COUNT_MASK) + 1), 7;
  case FENCE: return store(card, wide(words + 1), words + 3, 4), 4;
  case TRAP: return set_event(words[1] & EVENT_MASK), 2;
  case POLL:
    if (!(words[0] >> 31)) return 6; /* of a register, to flush a cache */
    load(card, &polled, wide(words + 1), sizeof polled);
    return (polled & words[4]) == words[3] ? 6 : 0;
  case ATOMIC_ADD:
    __atomic_add_fetch((uint64_t *)in_host_memory(card, wide(words + 1), WRITABLE), wide(words + 3), __ATOMIC_SEQ_CST);
    return 8;
  case TIMESTAMP: return store(card, wide(words + 1), &(uint64_t){CARD_CLOCK}, 8), 3;
  default: not_implemented("this kind of SDMA packet");
  }
}

static bool run_sdma_packet(struct ring *ring) {
  int words = run_sdma_words(ring->card, in_host_memory(ring->card, ring->start + *ring->read % ring->size, READABLE));
  if (!words || faulted) return false;
  __atomic_add_fetch(ring->read, 4 * words, __ATOMIC_SEQ_CST);
  return true;
}

/* Rings */

static bool has_work(struct ring *ring) {
  return ring->used && !faulted && *ring->read < __atomic_load_n(ring->written, __ATOMIC_ACQUIRE);
}

static pthread_cond_t work_waits = PTHREAD_COND_INITIALIZER;
static bool waiting;

void run_queues(void) {
  bool waited = waiting;
  for (bool moved = true; moved;) {
    moved = waiting = false;
    for (struct ring *ring = rings; ring < rings + ring_count; ring++) {
      while (has_work(ring) && (ring->copies ? run_sdma_packet : run_aql_packet)(ring)) moved = true;
      waiting |= has_work(ring);
    }
  }
  if (waiting && !waited) pthread_cond_signal(&work_waits);
}

/* For work that has to wait, and for the doorbells that doorbells.c does not hear. */
static void *poll_queues(void *unused) {
  enum { BUSY_NANOSECONDS = 200000, IDLE_NANOSECONDS = 5000000 };
  sigset_t all;
  sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, NULL);
  LOCK_UNTIL_RETURN(driver_mutex);
  for (;; run_queues()) {
    uint64_t end = nanoseconds() + (waiting ? BUSY_NANOSECONDS : IDLE_NANOSECONDS);
    pthread_cond_clockwait(&work_waits, &driver_mutex, CLOCK_MONOTONIC, &(struct timespec){end / 1000000000, end % 1000000000});
  }
  return NULL;
}

int create_queue(int card, struct kfd_ioctl_create_queue_args *wanted) {
  static pthread_t poller;
  uint32_t id = 0;
  while (id < ring_count && rings[id].used) id++;
  if (id == LENGTH(rings) || (!poller && pthread_create(&poller, NULL, poll_queues, NULL))) return ENOMEM;
  ring_count += id == ring_count;
  rings[id] = (struct ring){card, true, wanted->queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL, wanted->ring_base_address,
                            wanted->ring_size, (uint64_t *)wanted->write_pointer_address, (uint64_t *)wanted->read_pointer_address};
  wanted->queue_id = id, wanted->doorbell_offset = 3ull << 62 | sizeof(uint64_t) * id;
  return 0;
}

int destroy_queue(uint32_t id) { return id < ring_count && rings[id].used ? (rings[id].used = false) : EINVAL; }
