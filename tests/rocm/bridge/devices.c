/* What a CUDA build of torch asks and HIP cannot answer: contexts, NVIDIA's attributes, versions and NVML. */
#include "bridge.h"
#include <dlfcn.h>

/* A card has a context from when it is first chosen, and every thread has its current card's. */
static struct CUctx_st { bool active; } contexts[MAX_CARDS];

cudaError_t cudaSetDevice(int device) { return HIP(SetDevice)(device) ?: (contexts[device].active = true, cudaSuccess); }

CUresult cuCtxGetCurrent(CUcontext *context) {
  int device;
  return HIP(GetDevice)(&device) ?: ((*context = &contexts[device])->active = true, CUDA_SUCCESS);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  return *flags = 0, *active = contexts[device].active, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return *value = true, CUDA_SUCCESS;
  case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
  case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: return *value = false, CUDA_SUCCESS;
  default: not_implemented("cuDeviceGetAttribute for this attribute");
  }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .major = 9, .multiProcessorCount = 1, .warpSize = 32, .unifiedAddressing = 1, .pciBusID = device + 1,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}};
  return HIP(DeviceGetName)(card->name, (int)sizeof card->name, device) ?: HIP(DeviceGetUuid)(&card->uuid, device)
         ?: HIP(DeviceTotalMem)(&card->totalGlobalMem, device);
}

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

/* HIP has no log to listen to. */
CUresult cuLogsRegisterCallback(CUlogsCallback listener, void *data, CUlogsCallbackHandle *handle) { return CUDA_SUCCESS; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) { return CUDA_SUCCESS; }

/* Whatever is preloaded above this library comes first. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  *function = dlsym(dlopen(NULL, RTLD_LAZY), name);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

/* With these torch explains a lack of memory. They list no process, and no fabric. */
enum { NVML_SUCCESS = 0, NVML_NOT_SUPPORTED = 3 };
int nvmlInit_v2(void) { return NVML_SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = CUDA_VERSION, NVML_SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, const void **card) { return *card = contexts, NVML_SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses(void *card, unsigned *count, void *processes) { return *count = 0, NVML_SUCCESS; }
int nvmlDeviceGetGpuFabricInfoV(void *card, void *answer) { return NVML_SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
