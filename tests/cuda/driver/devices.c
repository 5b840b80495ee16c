/* The devices, their primary contexts, and the kinds of host that the stand-in can pose as. */
#include "stand_in.h"
#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
int device_count, card_of[MAX_CARDS];
__thread int current = -1;
CUresult fault;
bool peer_enabled[MAX_CARDS][MAX_CARDS];

static struct CUctx_st { bool active; } contexts[MAX_CARDS];
static enum { NEW, READY, FORKED } state;

const char *gpucts_stand_in(void) { return "simulated CUDA driver: host memory, no kernels, no NVIDIA card"; }

bool posing_as(const char *host) {
  static const char *const hosts[] = {"", "exclusive", "mps", "mig", "no-kernels", "no-peers", "fabric", "late-release"};
  const char *wanted = getenv("GPUCTS_STAND_IN_HOST") ?: "";
  for (size_t i = 0; i < sizeof hosts / sizeof *hosts; i++)
    if (!strcmp(wanted, hosts[i])) return !strcmp(wanted, host);
  not_implemented("this value of GPUCTS_STAND_IN_HOST");
}

static void after_fork(void) {
  state = FORKED;
  pthread_mutex_init(&mutex, NULL);
}

/* A card's driver writes to the kernel's log. */
CUresult fault_the_card(void) {
  const char *path = getenv("GPUCTS_STAND_IN_FAULT_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) fputs("illegal address\n", log), fclose(log);
  return fault = CUDA_ERROR_ILLEGAL_ADDRESS;
}

CUresult usable(void) { return state == READY ? fault : CUDA_ERROR_NOT_INITIALIZED; }

CUresult cuInit(unsigned flags) {
  LOCK_UNTIL_RETURN(mutex);
  if (state == NEW) {
    device_count = visible_cards("CUDA_VISIBLE_DEVICES", posing_as("mig") ? 1 : 2, card_of);
    REQUIRE(device_count, NO_DEVICE);
    open_cards();
    pthread_atfork(NULL, NULL, after_fork);
    state = READY;
  }
  REQUIRE(state == READY, NOT_INITIALIZED);
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

/* Its first version, by which the suite finds what torch calls. */
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
  return (*function = dlsym(RTLD_DEFAULT, name)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* Questions about a device are answered after a fault too. */
#define ASK_ABOUT(device) REQUIRE(state == READY, NOT_INITIALIZED); REQUIRE_DEVICE(device)

CUresult cuDeviceGetCount(int *count) {
  ASK_ABOUT(0);
  return *count = device_count, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
  ASK_ABOUT(number);
  return *device = number, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  ASK_ABOUT(device);
  snprintf(name, size, "Stand-in card %d%s", card_of[device], posing_as("mig") ? " MIG 1g.10gb" : "");
  return CUDA_SUCCESS;
}

/* The plain name is the one that older headers and the suite use. */
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) __attribute__((alias("cuDeviceGetUuid_v2")));
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  ASK_ABOUT(device);
  *uuid = (CUuuid){{0x57, 0x17, 0xd1, [14] = posing_as("mig"), card_of[device]}};
  struct stat file; /* another run has other cards, and need not share their lock with this one */
  if (!fstat(cards, &file)) memcpy(&uuid->bytes[4], &file.st_ino, sizeof file.st_ino);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device) {
  ASK_ABOUT(device);
  return *size = capacity(), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  enum { FABRIC_HANDLES = 128, MPS_ENABLED = 133 }; /* older headers lack them */
  ASK_ABOUT(device);
  switch ((int)attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: *value = posing_as("exclusive") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : 0; break;
  case MPS_ENABLED: *value = posing_as("mps"); break;
  case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: *value = card_of[device] + 1; break;
  case FABRIC_HANDLES: *value = posing_as("fabric"); break;
  case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
  case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: *value = 1; break;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
  case CU_DEVICE_ATTRIBUTE_INTEGRATED:
  case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
  case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
  case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: *value = 0; break;
  default: {
    char what[64];
    sprintf(what, "cuDeviceGetAttribute for attribute %d", attribute);
    not_implemented(what);
  }
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
  ASK_ABOUT(device);
  REQUIRE_DEVICE(peer);
  return *can = device != peer && !posing_as("mig") && !posing_as("no-peers"), CUDA_SUCCESS;
}

/* A context lasts as long as its process. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  LOCK_UNTIL_RETURN(mutex);
  ASK_ABOUT(device);
  if (!contexts[device].active) {
    size_t cost = setting("GPUCTS_STAND_IN_CONTEXT_MIB", 500) * MIB;
    REQUIRE(!posing_as("exclusive") || claim_card(card_of[device], true), DEVICE_UNAVAILABLE);
    if (cost && !new_memory(card_of[device], cost)) return claim_card(card_of[device], false), CUDA_ERROR_OUT_OF_MEMORY;
    contexts[device].active = true;
  }
  return *context = &contexts[device], CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  ASK_ABOUT(device);
  return *flags = 0, *active = contexts[device].active, CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = context ? context - contexts : -1, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current < 0 ? NULL : &contexts[current], CUDA_SUCCESS; }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  ENTER_CONTEXT;
  REQUIRE(peer - contexts != current, PEER_ACCESS_UNSUPPORTED);
  REQUIRE(!peer_enabled[current][peer - contexts], PEER_ACCESS_ALREADY_ENABLED);
  return peer_enabled[current][peer - contexts] = true, CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  ENTER_CONTEXT;
  return *free = free_bytes(card_of[current]), *total = capacity(), CUDA_SUCCESS;
}
