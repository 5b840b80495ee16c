/* The runtime's calls, on top of the driver's. The two number their errors alike. */
#include "stand_in.h"
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

static __thread cudaError_t last_error;

static cudaError_t noted(CUresult result) {
  if (result && result != CUDA_ERROR_NOT_READY) last_error = (cudaError_t)result;
  return (cudaError_t)result;
}

static CUresult use_device(int device) {
  CUcontext context;
  return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context);
}

static CUresult use_current(void) { return use_device(current < 0 ? 0 : current); }

/* The runtime starts the driver, and makes a context, when a call first needs it. */
#define STARTED(call) { return noted(cuInit(0) ?: (call)); }
#define IN_CONTEXT(call) { return noted(use_current() ?: (call)); }

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  return last_error = cudaSuccess, error;
}

/* Devices */

cudaError_t cudaDriverGetVersion(int *version) { return noted(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) STARTED(cuDeviceGetCount(count))
cudaError_t cudaGetDevice(int *device) STARTED((*device = current < 0 ? 0 : current, CUDA_SUCCESS))
cudaError_t cudaSetDevice(int device) STARTED(use_device(device))
cudaError_t cudaDeviceSynchronize(void) IN_CONTEXT(cuCtxSynchronize())
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) IN_CONTEXT(cuMemGetInfo(free, total))
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) STARTED(cuDeviceCanAccessPeer(can, device, peer))
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
    STARTED(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device))

static CUresult enable_peer(int device, unsigned flags) {
  CUcontext peer;
  return cuDevicePrimaryCtxRetain(&peer, device) ?: cuCtxEnablePeerAccess(peer, flags);
}
cudaError_t cudaDeviceEnablePeerAccess(int device, unsigned flags) IN_CONTEXT(enable_peer(device, flags))

static CUresult describe(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .major = 9, .totalGlobalMem = capacity(), .multiProcessorCount = 1, .warpSize = 32, .unifiedAddressing = 1,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}};
  return cuDeviceGetName(card->name, sizeof card->name, device) ?: cuDeviceGetUuid_v2(&card->uuid, device)
         ?: cuDeviceGetAttribute(&card->pciBusID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device);
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) STARTED(describe(card, device))

/* The newest version of a function. Whatever is preloaded above this library comes first. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  char second[128];
  snprintf(second, sizeof second, "%s_v2", name);
  void *program = dlopen(NULL, RTLD_LAZY);
  *function = dlsym(program, second) ?: dlsym(program, name);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return noted(cuInit(0));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *found) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION, flags, found);
}

/* Memory */

cudaError_t cudaMalloc(void **address, size_t size)
    IN_CONTEXT(size ? cuMemAlloc((CUdeviceptr *)address, size) : (*address = NULL, CUDA_SUCCESS))
cudaError_t cudaFree(void *address) IN_CONTEXT(cuMemFree((CUdeviceptr)address))
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) IN_CONTEXT(cuMemHostAlloc(address, size, flags))
cudaError_t cudaFreeHost(void *address) IN_CONTEXT(cuMemFreeHost(address))
cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) IN_CONTEXT(cuMemHostRegister(address, size, flags))
cudaError_t cudaHostGetDevicePointer(void **on_device, void *address, unsigned flags) { return *on_device = address, cudaSuccess; }
cudaError_t cudaHostUnregister(void *address) IN_CONTEXT(cuMemHostUnregister(address))
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address)
    IN_CONTEXT(cuIpcGetMemHandle((CUipcMemHandle *)handle, (CUdeviceptr)address))
cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags)
    IN_CONTEXT(cuIpcOpenMemHandle((CUdeviceptr *)address, *(CUipcMemHandle *)&handle, flags))
cudaError_t cudaIpcCloseMemHandle(void *address) IN_CONTEXT(cuIpcCloseMemHandle((CUdeviceptr)address))

/* A stream-ordered allocation is a plain one, so its pool keeps nothing back. Thousands of plain ones would be slow,
   so those of SLOT bytes share a slab, which is freed with the last of them. */
enum { SLOT = 512, SLAB = 8 << 20 };
static _Atomic uint64_t pooled;
static struct { char *start; size_t used, live; int device; } slab;
static pthread_mutex_t slab_lock = PTHREAD_MUTEX_INITIALIZER;

static bool take_slot(void **address) {
  pthread_mutex_lock(&slab_lock);
  if (!slab.live && !use_current() && !cuMemAlloc((CUdeviceptr *)&slab.start, SLAB)) slab.used = 0, slab.device = current;
  bool taken = slab.start && slab.device == current && slab.used < SLAB;
  if (taken) *address = slab.start + slab.used, slab.used += SLOT, slab.live++;
  pthread_mutex_unlock(&slab_lock);
  return taken;
}

static bool free_slot(char *address, CUresult *error) {
  pthread_mutex_lock(&slab_lock);
  bool is_slot = slab.start && address >= slab.start && address < slab.start + SLAB;
  if (is_slot && !--slab.live) *error = cuMemFree((CUdeviceptr)slab.start), slab.start = NULL;
  pthread_mutex_unlock(&slab_lock);
  return is_slot;
}

cudaError_t cudaMallocAsync(void **address, size_t size, cudaStream_t stream) {
  cudaError_t error = size == SLOT && take_slot(address) ? cudaSuccess : cudaMalloc(address, size);
  pooled += error ? 0 : size;
  return error;
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) {
  size_t size = SLOT;
  CUresult error = use_current();
  if (!error && !free_slot(address, &error))
    error = cuMemGetAddressRange(NULL, &size, (CUdeviceptr)address) ?: cuMemFree((CUdeviceptr)address);
  pooled -= error ? 0 : size;
  return noted(error);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) { return *pool = (cudaMemPool_t)&pooled, cudaSuccess; }
cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute, void *value) {
  return *(uint64_t *)value = 0, cudaSuccess; /* no capture can allocate in this way */
}
cudaError_t cudaDeviceSetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute, void *value) { return cudaSuccess; }
cudaError_t cudaDeviceGraphMemTrim(int device) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const struct cudaMemAccessDesc *list, size_t count) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t kept) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) { return cudaSuccess; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) {
  if (attribute < cudaMemPoolAttrReservedMemCurrent) not_implemented("cudaMemPoolGetAttribute for a pool's policy");
  return *(uint64_t *)value = pooled, cudaSuccess;
}

static CUresult locate(struct cudaPointerAttributes *found, void *address) {
  ENTER;
  struct range *mapping = overlapping(mappings, address, 1);
  *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
  if (mapping)
    *found = (struct cudaPointerAttributes){cudaMemoryTypeDevice, device_of(((struct handle *)mapping->owner)->memory), address};
  if (overlapping(pinned, address, 1)) *found = (struct cudaPointerAttributes){cudaMemoryTypeHost, 0, address, address};
  return CUDA_SUCCESS;
}
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address)
    STARTED(locate(found, (void *)address))

/* Work */

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind)
    IN_CONTEXT(copy(target, source, size, NULL, true, false))
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream)
    IN_CONTEXT(copy(target, source, size, stream, false, false))
cudaError_t cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t size, cudaStream_t stream)
    IN_CONTEXT(copy(target, source, size, stream, false, true))
cudaError_t cudaMemset(void *target, int byte, size_t size) IN_CONTEXT(fill(target, byte, 1, size, NULL))
cudaError_t cudaMemsetAsync(void *target, int byte, size_t size, cudaStream_t stream)
    IN_CONTEXT(fill(target, byte, 1, size, stream))
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream)
    IN_CONTEXT(launch(kernel, arguments, stream))
cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream)
    IN_CONTEXT(launch(kernel, arguments, stream))

/* Streams and events */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) IN_CONTEXT((*least = 0, *greatest = -5, CUDA_SUCCESS))
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
    IN_CONTEXT(cuStreamCreateWithPriority(stream, flags, priority))
cudaError_t cudaStreamQuery(cudaStream_t stream) IN_CONTEXT(cuStreamQuery(stream))
cudaError_t cudaStreamSynchronize(cudaStream_t stream) IN_CONTEXT(cuStreamSynchronize(stream))
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
    IN_CONTEXT(cuStreamWaitEvent(stream, event, flags))
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) IN_CONTEXT(cuEventCreate(event, flags))
cudaError_t cudaEventDestroy(cudaEvent_t event) STARTED(cuEventDestroy(event))
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) IN_CONTEXT(cuEventRecord(event, stream))
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags) not_implemented("cudaEventRecordWithFlags for an external event");
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) STARTED(cuEventQuery(event))
cudaError_t cudaEventSynchronize(cudaEvent_t event) STARTED(cuEventSynchronize(event))
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event)
    IN_CONTEXT(cuIpcGetEventHandle((CUipcEventHandle *)handle, event))
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle)
    IN_CONTEXT(cuIpcOpenEventHandle(event, *(CUipcEventHandle *)&handle))

/* Graphs */

static struct nodes nodes_of(const cudaGraphNode_t *given, size_t count) {
  struct nodes all = {0};
  for (size_t i = 0; i < count; i++) add_nodes(&all, &(struct nodes){{(struct work *)given[i]}, 1});
  return all;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
    STARTED(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode))
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
    IN_CONTEXT(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode))
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) IN_CONTEXT(cuStreamEndCapture(stream, graph))
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    IN_CONTEXT(capture_status(stream, (CUstreamCaptureStatus *)status, NULL, NULL))
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *count) {
  CUgraph capture = NULL;
  CUresult result = use_current() ?: capture_status(stream, (CUstreamCaptureStatus *)status, id, &capture);
  if (graph) *graph = capture;
  if (nodes) *nodes = capture ? (cudaGraphNode_t *)stream->last_nodes.at : NULL;
  if (count) *count = capture ? stream->last_nodes.count : 0;
  return noted(result);
}
cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *found,
#if CUDART_VERSION >= 13000
                                         cudaGraphEdgeData *edges,
#endif
                                         size_t *count) {
  struct nodes *after = &((struct work *)node)->after;
  if (!found || *count > after->count) *count = after->count;
  if (found) memcpy(found, after->at, *count * sizeof *found);
  return cudaSuccess;
}
cudaError_t cudaGraphAddEmptyNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after, size_t count) {
  append(&graph->queue, (struct work){DELAY, .after = nodes_of(after, count)});
  return *node = (cudaGraphNode_t)graph->queue.last, cudaSuccess;
}
cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, enum cudaGraphNodeType *type) {
  struct work *work = (struct work *)node;
  return *type = work->kind == COPY ? cudaGraphNodeTypeMemcpy : work->size ? cudaGraphNodeTypeKernel : cudaGraphNodeTypeEmpty, cudaSuccess;
}
cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t *nodes,
#if CUDART_VERSION >= 13000
                                                const cudaGraphEdgeData *edges,
#endif
                                                size_t count, unsigned flags) {
  struct nodes given = nodes_of(nodes, count);
  if (flags == cudaStreamSetCaptureDependencies) stream->last_nodes.count = 0;
  return add_nodes(&stream->last_nodes, &given), cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) STARTED(cuGraphGetNodes(graph, nodes, count))
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags)
    IN_CONTEXT(cuGraphInstantiateWithFlags(runnable, graph, flags))
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) IN_CONTEXT(cuGraphLaunch(runnable, stream))
cudaError_t cudaGraphDestroy(cudaGraph_t graph) STARTED(cuGraphDestroy(graph))
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) STARTED(cuGraphExecDestroy(runnable))
