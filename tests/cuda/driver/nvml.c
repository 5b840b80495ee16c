/* As libnvidia-ml.so.1: the few management calls with which torch counts cards and explains a lack of memory. */
#include "stand_in.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = CUDA_VERSION, SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = setting("GPUCTS_STAND_IN_CARDS", posing_as("mig") ? 1 : 2), SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, const void **card) { return *card = card_of, SUCCESS; }

/* Lists nobody, as in a container. On a MIG slice, a process may not ask about the whole card. */
int nvmlDeviceGetComputeRunningProcesses(void *card, unsigned *count, void *processes) {
  return *count = 0, posing_as("mig") ? NO_PERMISSION : SUCCESS;
}

/* A zeroed answer says that the card is on no fabric. */
struct fabric { unsigned version; char cluster[16]; int status; unsigned clique; unsigned char state; };
int nvmlDeviceGetGpuFabricInfoV(void *card, struct fabric *answer) {
  enum { COMPLETED = 3 };
  if (posing_as("fabric")) answer->state = COMPLETED, answer->cluster[0] = 1;
  return SUCCESS;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
