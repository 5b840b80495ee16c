/* The calls that HIP answers. */
#include "bridge.h"

const char *gpucts_stand_in(void) {
  return "a CUDA build of torch forwarded to HIP, so torch's USE_ROCM branches did not run; "
         "simulated amdgpu kernel driver: host memory, no kernels, no AMD card";
}

RUNTIME(GetLastError) RUNTIME(PeekAtLastError)
RUNTIME(GetDeviceCount) RUNTIME(GetDevice) RUNTIME(DeviceSynchronize) RUNTIME(MemGetInfo)
RUNTIME(DeviceCanAccessPeer) RUNTIME(DeviceEnablePeerAccess)
RUNTIME(Malloc) RUNTIME(Free) RUNTIME(HostRegister) RUNTIME(HostUnregister) RUNTIME(PointerGetAttributes)
FORWARD(cudaHostAlloc, HostMalloc, ) FORWARD(cudaFreeHost, HostFree, )
RUNTIME(MallocAsync) RUNTIME(FreeAsync) RUNTIME(DeviceGetDefaultMemPool) RUNTIME(MemPoolTrimTo)
RUNTIME(MemPoolSetAttribute) RUNTIME(MemPoolGetAttribute) RUNTIME(MemPoolSetAccess)
RUNTIME(DeviceGetGraphMemAttribute) RUNTIME(DeviceSetGraphMemAttribute) RUNTIME(DeviceGraphMemTrim)
RUNTIME(IpcGetMemHandle) RUNTIME(IpcCloseMemHandle) RUNTIME(IpcGetEventHandle)
RUNTIME(Memcpy) RUNTIME(MemcpyAsync) RUNTIME(MemcpyPeerAsync) RUNTIME(Memset) RUNTIME(MemsetAsync)
RUNTIME(DeviceGetStreamPriorityRange) RUNTIME(StreamCreateWithPriority) RUNTIME(StreamQuery)
RUNTIME(StreamSynchronize) RUNTIME(StreamWaitEvent)
RUNTIME(EventCreateWithFlags) RUNTIME(EventDestroy) RUNTIME(EventRecord) RUNTIME(EventRecordWithFlags)
RUNTIME(EventQuery) RUNTIME(EventSynchronize) RUNTIME(EventElapsedTime)
RUNTIME(ThreadExchangeStreamCaptureMode) RUNTIME(StreamBeginCapture) RUNTIME(StreamEndCapture) RUNTIME(StreamIsCapturing)
RUNTIME(GraphGetNodes) RUNTIME(GraphLaunch) RUNTIME(GraphDestroy) RUNTIME(GraphExecDestroy)

/* CUDA's driver leaves the runtime's last error alone, and torch's CUDA branch counts on that. */
static int cleared(int status) { return status ? (HIP(GetLastError)(), status) : 0; }
#define DRIVER(name) FORWARD(cu##name, name, cleared)

DRIVER(Init) DRIVER(DeviceGet)
DRIVER(MemAddressReserve) DRIVER(MemAddressFree) DRIVER(MemCreate) DRIVER(MemRelease) DRIVER(MemMap) DRIVER(MemUnmap)
DRIVER(MemSetAccess) DRIVER(MemGetAllocationGranularity) DRIVER(MemExportToShareableHandle)
DRIVER(MemImportFromShareableHandle) /* HIP 7.2 takes the fd by value too */

cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags) {
  return HIP(IpcOpenMemHandle)(address, handle, flags);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) { return HIP(IpcOpenEventHandle)(event, handle); }

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  if (edges) *edges = NULL;
  return HIP(StreamGetCaptureInfo_v2)(stream, status, id, graph, nodes, count);
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *found, cudaGraphEdgeData *edges, size_t *count) {
  return HIP(GraphNodeGetDependencies)(node, found, count);
}

/* HIP refuses the flag for node priorities, which a ROCm build does not pass. */
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags) {
  return HIP(GraphInstantiateWithFlags)(runnable, graph, flags & ~cudaGraphInstantiateFlagUseNodePriority);
}

const char *hipGetErrorName(int status), *hipGetErrorString(int status);
const char *cudaGetErrorName(cudaError_t status) { return hipGetErrorName(status); }
const char *cudaGetErrorString(cudaError_t status) { return hipGetErrorString(status); }
CUresult cuGetErrorString(CUresult status, const char **text) { return *text = hipGetErrorString(status), CUDA_SUCCESS; }
