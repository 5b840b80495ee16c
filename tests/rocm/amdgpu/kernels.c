/* No machine code runs. A few kernels are known by name, and the host does what their source says. */
#include "amdgpu.h"
#include <hsa/hsa.h>
#include <stdio.h>

/* The driver sees only a kernel's address, so its name is noted when HIP asks the HSA runtime for that. */
static struct name { uint64_t code; struct name *next; char text[]; } *names;

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t symbol, hsa_executable_symbol_info_t what, void *value) {
  __auto_type ask = REAL_IN("libhsa-runtime64.so.1", hsa_executable_symbol_get_info);
  hsa_status_t status = ask(symbol, what, value);
  uint32_t length;
  if (status || what != HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT || ask(symbol, HSA_EXECUTABLE_SYMBOL_INFO_NAME_LENGTH, &length))
    return status;
  struct name *name = calloc(1, sizeof *name + length + 1);
  ask(symbol, HSA_EXECUTABLE_SYMBOL_INFO_NAME, name->text);
  LOCK_UNTIL_RETURN(driver_mutex);
  name->code = *(uint64_t *)value, name->next = names, names = name;
  return status;
}

#define ARGUMENTS(...) struct { __VA_ARGS__; } given; load(ring->card, &given, arguments, sizeof given); if (faulted) return false

/* HIP's own */

static bool copy_buffer(struct ring *ring, uint64_t arguments) {
  ARGUMENTS(uint64_t source, target, size; uint32_t remainder, unit; uint64_t end);
  return copy_bytes(ring->card, given.target, given.source, given.end - given.target + given.remainder), true;
}

static bool fill_buffer(struct ring *ring, uint64_t arguments) {
  ARGUMENTS(uint64_t target, pattern; uint32_t units, unit; uint64_t end);
  char pattern[given.units * given.unit];
  load(ring->card, pattern, given.pattern, sizeof pattern);
  return fill_bytes(ring->card, given.target, given.end - given.target, pattern, sizeof pattern), true;
}

static bool write_value(struct ring *ring, uint64_t arguments) {
  ARGUMENTS(uint64_t narrow, wide, value);
  return store(ring->card, given.narrow ?: given.wide, &given.value, given.narrow ? 4 : 8), true;
}

static bool wait_for_value(struct ring *ring, uint64_t arguments) {
  enum { AT_LEAST, EQUAL, AND };
  ARGUMENTS(uint64_t narrow, wide, value, condition, mask);
  uint64_t seen = 0;
  load(ring->card, &seen, given.narrow ?: given.wide, given.narrow ? 4 : 8);
  seen &= given.mask;
  if (given.condition > AND) not_implemented("a stream's wait with this condition");
  return given.condition == AT_LEAST ? seen >= given.value : given.condition == EQUAL ? seen == given.value : seen & given.value;
}

/* Those of bridge/kernels.hip */

static bool linger(struct ring *ring, uint64_t arguments) {
  ARGUMENTS(uint64_t length);
  if (nanoseconds() < (ring->sleep_ends = ring->sleep_ends ?: nanoseconds() + given.length)) return false;
  return ring->sleep_ends = 0, true;
}

static bool fill(struct ring *ring, uint64_t arguments) {
  ARGUMENTS(uint64_t target, value, width, count);
  return fill_bytes(ring->card, given.target, given.width * given.count, &given.value, given.width), true;
}

/* The HSA runtime's own copy has no symbol. It takes the bounds of its phases: four if both sides are aligned alike, else two. */
static bool copy_in_phases(struct ring *ring, uint64_t arguments) {
  ARGUMENTS(struct { uint64_t source, target; } bounds[5]);
  uint64_t source = given.bounds[0].source, distance = given.bounds[0].target - source;
  int last = distance % 4 ? 2 : 4;
  for (int i = 1; i <= last; i++)
    if (given.bounds[i].target - given.bounds[i].source != distance) not_implemented("a kernel without a name");
  return copy_bytes(ring->card, source + distance, source, given.bounds[last].source - source), true;
}

static const struct { const char *name; bool (*run)(struct ring *, uint64_t); } known[] = {
    {"__amd_rocclr_copyBuffer.kd", copy_buffer},
    {"__amd_rocclr_fillBufferAligned.kd", fill_buffer},
    {"__amd_rocclr_streamOpsWrite.kd", write_value},
    {"__amd_rocclr_streamOpsWait.kd", wait_for_value},
    {"linger.kd", linger},
    {"fill.kd", fill},
};

bool run_kernel(struct ring *ring, uint64_t code, uint64_t arguments) {
  struct name *name = names;
  while (name && name->code != code) name = name->next;
  if (!name) return copy_in_phases(ring, arguments);
  for (size_t i = 0; i < LENGTH(known); i++)
    if (!strcmp(name->text, known[i].name)) return known[i].run(ring, arguments);
  char what[512];
  snprintf(what, sizeof what, "the kernel %s", name->text);
  not_implemented(what);
}
