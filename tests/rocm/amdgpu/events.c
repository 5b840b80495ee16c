/* The KFD's events, by which a card wakes a thread or reports a fault. */
#include "amdgpu.h"
#include <time.h>

static struct event {
  bool used, set, resets_itself;
  uint32_t type;
  uint64_t age;
} events[KFD_SIGNAL_EVENT_LIMIT];

static struct waiter {
  struct kfd_event_data *awaited;
  uint32_t count;
  pthread_cond_t woken;
  struct waiter *next;
} *waiters;

bool faulted;
static struct kfd_hsa_memory_exception_data fault;

static struct event *event_of(uint32_t id) { return id < LENGTH(events) && events[id].used ? &events[id] : NULL; }

void set_event(uint32_t id) {
  struct event *event = event_of(id);
  if (!event) return;
  event->set = true, event->age++;
  for (struct waiter *waiter = waiters; waiter; waiter = waiter->next)
    for (uint32_t i = 0; i < waiter->count; i++)
      if (waiter->awaited[i].event_id == id) event->set = !event->resets_itself, pthread_cond_signal(&waiter->woken);
}

void report_fault(int card, uint64_t address, bool read_only) {
  if (faulted) return;
  faulted = true;
  fault = (struct kfd_hsa_memory_exception_data){{.NotPresent = !read_only, .ReadOnly = read_only}, address, FIRST_GPU_ID + card};
  for (uint32_t id = 0; id < LENGTH(events); id++)
    if (events[id].type == KFD_IOC_EVENT_MEMORY) set_event(id);
}

int create_event(struct kfd_ioctl_create_event_args *wanted) {
  uint32_t id = 1;
  while (event_of(id)) id++;
  if (id == LENGTH(events)) return ENOMEM;
  events[id] = (struct event){.used = true, .resets_itself = wanted->auto_reset, .type = wanted->event_type, .age = 1};
  wanted->event_id = wanted->event_slot_index = wanted->event_trigger_data = id;
  wanted->event_page_offset = 2ull << 62; /* without one, a signal has no mailbox and so asks for no interrupt */
  return 0;
}

int destroy_event(uint32_t id) { return event_of(id) ? (events[id].used = false) : EINVAL; }
int reset_event(uint32_t id) { return event_of(id) ? (events[id].set = false) : EINVAL; }

/* Tells the waiter about each event that has grown older than it knew. */
static uint32_t report_set(struct waiter *waiter, const uint64_t *ages) {
  uint32_t count = 0;
  for (uint32_t i = 0; i < waiter->count; i++) {
    struct kfd_event_data *data = &waiter->awaited[i];
    struct event *event = &events[data->event_id];
    if (event->age == ages[i]) continue;
    if (event->type == KFD_IOC_EVENT_MEMORY) data->memory_exception_data = fault;
    if (event->type == KFD_IOC_EVENT_SIGNAL && data->signal_event_data.last_event_age)
      data->signal_event_data.last_event_age = event->age;
    count++;
  }
  return count;
}

int wait_for_events(struct kfd_ioctl_wait_events_args *wait) {
  struct waiter waiter = {(void *)wait->events_ptr, wait->num_events, PTHREAD_COND_INITIALIZER, waiters}, **link = &waiters;
  uint64_t ages[waiter.count], end = nanoseconds() + wait->timeout * 1000000ull;
  for (uint32_t i = 0; i < waiter.count; i++) {
    struct event *event = event_of(waiter.awaited[i].event_id);
    if (!event) return EINVAL;
    uint64_t known = event->type == KFD_IOC_EVENT_SIGNAL ? waiter.awaited[i].signal_event_data.last_event_age : 0;
    ages[i] = event->set ? 0 : known ?: event->age;
    event->set &= !event->resets_itself;
  }
  waiters = &waiter;
  run_queues();
  struct timespec deadline = {end / 1000000000, end % 1000000000};
  wait->wait_result = KFD_IOC_WAIT_RESULT_COMPLETE;
  while (!wait->wait_result && report_set(&waiter, ages) < (wait->wait_for_all ? waiter.count : 1))
    if (pthread_cond_clockwait(&waiter.woken, &driver_mutex, CLOCK_MONOTONIC, &deadline))
      wait->wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
  while (*link != &waiter) link = &(*link)->next;
  *link = waiter.next;
  return 0;
}
