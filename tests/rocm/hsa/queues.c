/* Signals, queues and copies. Work completes as it is submitted, so it never waits for other work. */
#include "stand_in.h"
#include <hsa/amd_hsa_signal.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

/* HIP reads inside signals and queues, so both have AMD's own layout. */
static amd_signal_t *inside(hsa_signal_t signal) { return (amd_signal_t *)signal.handle; }

static void *zeroed(size_t size) { return memset(aligned_alloc(64, size), 0, size); }

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t *consumers,
                               hsa_signal_t *signal) {
  signal->handle = (uint64_t)zeroed(sizeof(amd_signal_t));
  inside(*signal)->value = value;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t *consumers,
                                   uint64_t attributes, hsa_signal_t *signal) {
  return hsa_signal_create(value, count, consumers, signal);
}

/* Never freed: the handlers' thread may still be looking at it. */
hsa_status_t hsa_signal_destroy(hsa_signal_t signal) { return HSA_STATUS_SUCCESS; }

hsa_signal_value_t hsa_signal_load_relaxed(hsa_signal_t signal) {
  return __atomic_load_n(&inside(signal)->value, __ATOMIC_SEQ_CST);
}

void hsa_signal_add_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  if (signal.handle) __atomic_add_fetch(&inside(signal)->value, value, __ATOMIC_SEQ_CST);
}

void hsa_signal_subtract_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_add_relaxed(signal, -value);
}

static void run_packets(amd_queue_t *queue, uint64_t last) {
  hsa_barrier_and_packet_t *ring = queue->hsa_queue.base_address; /* all kinds share header and signal */
  for (; queue->read_dispatch_id <= last; queue->read_dispatch_id++) {
    hsa_barrier_and_packet_t *packet = &ring[queue->read_dispatch_id % queue->hsa_queue.size];
    if ((uint8_t)packet->header == HSA_PACKET_TYPE_KERNEL_DISPATCH) {
      /* To drop it in silence would look like a wrong result of the runtime. */
      fputs("HSA stand-in: a kernel was launched (memsets and device-to-device copies are kernels)\n", stderr);
      abort();
    }
    packet->header = HSA_PACKET_TYPE_INVALID;
    hsa_signal_subtract_relaxed(packet->completion_signal, 1);
  }
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  __atomic_store_n(&inside(signal)->value, value, __ATOMIC_SEQ_CST);
  if (inside(signal)->kind == AMD_SIGNAL_KIND_DOORBELL) run_packets(inside(signal)->queue_ptr, value);
}

#define SAME_AS(name) __attribute__((alias(#name)))
void hsa_signal_store_relaxed(hsa_signal_t, hsa_signal_value_t) SAME_AS(hsa_signal_store_screlease);
void hsa_signal_silent_store_relaxed(hsa_signal_t, hsa_signal_value_t) SAME_AS(hsa_signal_store_screlease);

static bool holds(hsa_signal_condition_t condition, hsa_signal_value_t value, hsa_signal_value_t bound) {
  switch (condition) {
  case HSA_SIGNAL_CONDITION_EQ: return value == bound;
  case HSA_SIGNAL_CONDITION_NE: return value != bound;
  case HSA_SIGNAL_CONDITION_LT: return value < bound;
  default: return value >= bound;
  }
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t bound, uint64_t nanoseconds, hsa_wait_state_t how) {
  for (uint64_t waited = 0;; waited += 20000, usleep(20)) {
    hsa_signal_value_t value = hsa_signal_load_relaxed(signal);
    if (holds(condition, value, bound) || waited >= nanoseconds) return value;
  }
}

/* One thread runs all handlers, as in ROCr. One for each would show as leaking stacks and heaps. */
static struct watch {
  hsa_signal_t signal;
  hsa_signal_condition_t condition;
  hsa_signal_value_t bound;
  hsa_amd_signal_handler handler;
  void *data;
  struct watch *next;
} *watches, **end_of_watches = &watches;
static pthread_mutex_t watches_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t watch_added = PTHREAD_COND_INITIALIZER;

static void add_watch(struct watch *watch) {
  pthread_mutex_lock(&watches_lock);
  watch->next = NULL;
  *end_of_watches = watch;
  end_of_watches = &watch->next;
  pthread_cond_signal(&watch_added);
  pthread_mutex_unlock(&watches_lock);
}

static struct watch *take_watches(void) {
  pthread_mutex_lock(&watches_lock);
  while (!watches) pthread_cond_wait(&watch_added, &watches_lock);
  struct watch *taken = watches;
  *(end_of_watches = &watches) = NULL;
  pthread_mutex_unlock(&watches_lock);
  return taken;
}

static void *keep_watch(void *unused) {
  for (;; usleep(20))
    for (struct watch *watch = take_watches(), *next; watch; watch = next) {
      next = watch->next;
      hsa_signal_value_t value = hsa_signal_load_relaxed(watch->signal);
      if (!holds(watch->condition, value, watch->bound) || watch->handler(value, watch->data)) add_watch(watch);
      else free(watch);
    }
  return NULL;
}

static void start_watching(void) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, keep_watch, NULL)) abort();
}

hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t condition,
                                          hsa_signal_value_t bound, hsa_amd_signal_handler handler, void *data) {
  static pthread_once_t started = PTHREAD_ONCE_INIT;
  pthread_once(&started, start_watching);
  struct watch *watch = malloc(sizeof *watch);
  *watch = (struct watch){signal, condition, bound, handler, data};
  add_watch(watch);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*on_error)(hsa_status_t, hsa_queue_t *, void *), void *data,
                              uint32_t private_size, uint32_t group_size, hsa_queue_t **result) {
  amd_queue_t *queue = zeroed(sizeof *queue);
  hsa_signal_t doorbell;
  hsa_signal_create(0, 0, NULL, &doorbell);
  inside(doorbell)->kind = AMD_SIGNAL_KIND_DOORBELL;
  inside(doorbell)->queue_ptr = queue;
  void *ring = zeroed(size * sizeof(hsa_barrier_and_packet_t));
  queue->hsa_queue = (hsa_queue_t){.type = type, .base_address = ring, .doorbell_signal = doorbell, .size = size};
  *result = &queue->hsa_queue;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_queue_destroy(hsa_queue_t *queue) {
  free(queue->base_address);
  free(queue);
  return HSA_STATUS_SUCCESS;
}

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t *queue, uint64_t count) {
  return __atomic_fetch_add(&((amd_queue_t *)queue)->write_dispatch_id, count, __ATOMIC_SEQ_CST);
}

uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t *queue) {
  return ((amd_queue_t *)queue)->write_dispatch_id;
}

uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t *queue) {
  return ((amd_queue_t *)queue)->read_dispatch_id;
}

uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t *) SAME_AS(hsa_queue_load_read_index_relaxed);

hsa_status_t hsa_amd_profiling_set_profiler_enabled(hsa_queue_t *queue, int enable) { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_amd_memory_copy_engine_status(hsa_agent_t to, hsa_agent_t from, uint32_t *value) {
  ANSWER(uint32_t, HSA_AMD_SDMA_ENGINE_0 | HSA_AMD_SDMA_ENGINE_1);
}

hsa_status_t hsa_amd_memory_async_copy(void *to, hsa_agent_t to_agent, const void *from, hsa_agent_t from_agent,
                                       size_t size, uint32_t count, const hsa_signal_t *after, hsa_signal_t done) {
  memmove(to, from, size);
  hsa_signal_subtract_relaxed(done, 1);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void *to, hsa_agent_t to_agent, const void *from,
                                                 hsa_agent_t from_agent, size_t size, uint32_t count,
                                                 const hsa_signal_t *after, hsa_signal_t done,
                                                 hsa_amd_sdma_engine_id_t engine, bool force) {
  return hsa_amd_memory_async_copy(to, to_agent, from, from_agent, size, count, after, done);
}
