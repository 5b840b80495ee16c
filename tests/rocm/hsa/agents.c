/* One CPU and GPUCTS_STAND_IN_CARDS gfx90a cards (default 1), told apart by name, UUID and PCI bus. */
#include "stand_in.h"
#include <stdio.h>
#include <time.h>

static const char ISA[] = "amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-";

const char *gpucts_stand_in(void) { return "simulated HSA layer: host memory, no kernels, no AMD card"; }

hsa_status_t hsa_init(void) { return HSA_STATUS_SUCCESS; }
hsa_status_t hsa_shut_down(void) { return HSA_STATUS_SUCCESS; }

/* ROCR_VISIBLE_DEVICES belongs to this layer. HIP applies HIP_VISIBLE_DEVICES to what is left. */
hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data) {
  int cards[MAX_CARDS], count = visible_cards("ROCR_VISIBLE_DEVICES", 1, cards);
  hsa_status_t status = visit((hsa_agent_t){CPU + 1}, data);
  for (int i = 0; i < count && !status; i++) status = visit((hsa_agent_t){cards[i] + 2}, data);
  return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value) {
  int number = agent_number(agent), card = number - 1;
  switch ((int)attribute) {
  case HSA_AGENT_INFO_NAME: strcpy(value, number == CPU ? "cpu" : "gfx90a"); break;
  case HSA_AMD_AGENT_INFO_PRODUCT_NAME: sprintf(value, "Stand-in card %d", card); break;
  case HSA_AMD_AGENT_INFO_UUID: sprintf(value, "GPU-5717d1%010x", card); break;
  case HSA_AGENT_INFO_DEVICE: ANSWER(uint32_t, number == CPU ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
  case HSA_AGENT_INFO_NODE:
  case HSA_AMD_AGENT_INFO_DRIVER_NODE_ID: ANSWER(uint32_t, number);
  case HSA_AMD_AGENT_INFO_BDFID: ANSWER(uint32_t, number << 8);
  case HSA_AMD_AGENT_INFO_MEMORY_AVAIL: ANSWER(uint64_t, CARD_BYTES - bytes_in_use(number));

  /* The rest describes a plausible card. HIP refuses an agent that leaves one of these unanswered. */
  case HSA_AGENT_INFO_PROFILE: ANSWER(hsa_profile_t, HSA_PROFILE_BASE);
  case HSA_AGENT_INFO_VERSION_MAJOR:
  case HSA_AGENT_INFO_VERSION_MINOR: ANSWER(uint16_t, 1);
  case HSA_AGENT_INFO_WAVEFRONT_SIZE:
  case HSA_AMD_AGENT_INFO_CACHELINE_SIZE: ANSWER(uint32_t, 64);
  case HSA_AGENT_INFO_QUEUE_MAX_SIZE:
  case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE:
  case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY:
  case HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY:
  case HSA_AMD_AGENT_INFO_MEMORY_WIDTH: ANSWER(uint32_t, 1024);
  case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
  case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT:
  case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: ANSWER(uint32_t, 32);
  case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU: ANSWER(uint32_t, 4);
  case HSA_AMD_AGENT_INFO_NUM_SDMA_ENG: ANSWER(uint32_t, 2);
  case HSA_AMD_AGENT_INFO_NUM_XCC: ANSWER(uint32_t, 1);
  case HSA_AMD_AGENT_INFO_CHIP_ID: ANSWER(uint32_t, 0x740f);
  case HSA_AMD_AGENT_INFO_ASIC_REVISION:
  case HSA_AMD_AGENT_INFO_DOMAIN: ANSWER(uint32_t, 0);
  case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES:
  case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS: ANSWER(bool, false);
  case HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES: ANSWER(uint64_t, 0);
  case HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY: ANSWER(uint64_t, 1000000000);
  case HSA_AMD_AGENT_INFO_HDP_FLUSH: ANSWER(hsa_amd_hdp_flush_t, NULL, NULL);
  case HSA_AGENT_INFO_WORKGROUP_MAX_DIM: memcpy(value, (uint16_t[]){1024, 1024, 1024}, 6); break;
  case HSA_AGENT_INFO_CACHE_SIZE: memcpy(value, (uint32_t[]){16 << 10, 8 << 20, 0, 0}, 16); break;
  case HSA_AGENT_INFO_EXTENSIONS: memset(value, 0, 128); break;
  default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t agent, hsa_status_t (*visit)(hsa_isa_t, void *), void *data) {
  return visit((hsa_isa_t){1}, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t isa, hsa_isa_info_t attribute, void *value) {
  if (attribute == HSA_ISA_INFO_NAME_LENGTH) ANSWER(uint32_t, sizeof ISA);
  if (attribute != HSA_ISA_INFO_NAME) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  strcpy(value, ISA);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  switch (attribute) {
  case HSA_SYSTEM_INFO_TIMESTAMP: ANSWER(uint64_t, now.tv_sec * 1000000000ull + now.tv_nsec);
  case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: ANSWER(uint64_t, 1000000000);
  case HSA_AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED:
  case HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED: ANSWER(bool, true);
  case HSA_AMD_SYSTEM_INFO_SVM_SUPPORTED:
  case HSA_AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT: ANSWER(bool, false);
  default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}
