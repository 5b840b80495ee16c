/* A doorbell is a plain store, which nothing beneath the HSA runtime could hear without spinning. So the calls that
 * ring one are passed on to it unchanged, and the queues then run in the caller's thread. This is only for speed. */
#include "amdgpu.h"
#include <hsa/hsa_ext_amd.h>

#define HSA(function) REAL_IN("libhsa-runtime64.so.1", function)

static hsa_status_t rung(hsa_status_t status) {
  LOCK_UNTIL_RETURN(driver_mutex);
  return run_queues(), status;
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  HSA(hsa_signal_store_screlease)(signal, value);
  rung(HSA_STATUS_SUCCESS);
}

hsa_status_t hsa_amd_memory_async_copy(void *target, hsa_agent_t to, const void *source, hsa_agent_t from, size_t size,
                                       uint32_t count, const hsa_signal_t *after, hsa_signal_t done) {
  return rung(HSA(hsa_amd_memory_async_copy)(target, to, source, from, size, count, after, done));
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void *target, hsa_agent_t to, const void *source, hsa_agent_t from,
                                                 size_t size, uint32_t count, const hsa_signal_t *after, hsa_signal_t done,
                                                 hsa_amd_sdma_engine_id_t engine, bool forced) {
  return rung(HSA(hsa_amd_memory_async_copy_on_engine)(target, to, source, from, size, count, after, done, engine, forced));
}

/* A thread that spins would take a core from the one that plays the card. */
hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition, hsa_signal_value_t value,
                                             uint64_t timeout, hsa_wait_state_t hint) {
  rung(HSA_STATUS_SUCCESS);
  return HSA(hsa_signal_wait_scacquire)(signal, condition, value, timeout, HSA_WAIT_STATE_BLOCKED);
}
