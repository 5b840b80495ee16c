/* Stream capture, the calls that invalidate one, and graphs as plain lists of work. */
#include "stand_in.h"

struct CUgraphExec_st { struct queue queue; };
static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult invalidate(CUgraph capture, CUresult error) { return capture->invalid = true, error; }

/* For a call that may synchronize. cuda.h gives the rule under cuThreadExchangeStreamCaptureMode. */
CUresult unsafe_call(void) {
  CUresult refusal = CUDA_SUCCESS;
  for (CUstream stream = streams; stream && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED; stream = stream->next) {
    CUgraph capture = stream->capture;
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    bool global = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (global || pthread_equal(capture->thread, pthread_self()))
      refusal = invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return refusal;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CUstreamCaptureMode before = thread_mode;
  return thread_mode = *mode, *mode = before, CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  static uint64_t last_id;
  ENTER_CONTEXT;
  REQUIRE(stream && stream != CU_STREAM_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(!resolve(stream)->capture, ILLEGAL_STATE);
  stream->capture = malloc(sizeof *stream->capture);
  *stream->capture = (struct CUgraph_st){.id = ++last_id, .origin = stream, .thread = pthread_self(), .mode = mode};
  return CUDA_SUCCESS;
}

void add_nodes(struct nodes *nodes, const struct nodes *more) {
  for (size_t i = 0; i < more->count; i++) {
    size_t place = 0;
    while (place < nodes->count && nodes->at[place] != more->at[i]) place++;
    if (place == sizeof nodes->at / sizeof *nodes->at) not_implemented("a node with so many dependencies");
    if (place == nodes->count) nodes->at[nodes->count++] = more->at[i];
  }
}

CUresult capture_status(CUstream stream, CUstreamCaptureStatus *status, unsigned long long *id, CUgraph *graph) {
  ENTER_CONTEXT;
  CUgraph capture = resolve(stream)->capture;
  *status = !capture           ? CU_STREAM_CAPTURE_STATUS_NONE
            : capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                               : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture;
  return CUDA_SUCCESS;
}

static CUresult discard(struct queue *queue) {
  for (struct work *work; (work = queue->first); free(work)) queue->first = work->next;
  return free(queue), CUDA_SUCCESS; /* the queue is the first member of either kind of graph */
}

CUresult cuStreamEndCapture(CUstream origin, CUgraph *graph) {
  ENTER_CONTEXT;
  CUgraph capture = resolve(origin)->capture;
  *graph = NULL;
  REQUIRE(capture, ILLEGAL_STATE);
  if (capture->origin != origin) return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  CUresult error = capture->invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !pthread_equal(capture->thread, pthread_self()))
    error = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  for (CUstream stream = streams; stream; stream = stream->next) {
    if (stream->capture != capture) continue;
    if (stream != origin && stream->unjoined) error = error ?: CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    stream->capture = NULL, stream->unjoined = false, stream->last_nodes.count = 0;
  }
  return error ? discard(&capture->queue) : (*graph = capture, CUDA_SUCCESS), error;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  if (nodes) not_implemented("cuGraphGetNodes for more than their count");
  *count = 0;
  for (struct work *work = graph->queue.first; work; work = work->next) ++*count;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *runnable, CUgraph graph, unsigned long long flags) {
  ENTER_CONTEXT;
  *runnable = calloc(1, sizeof **runnable);
  for (struct work *work = graph->queue.first; work; work = work->next) append(&(*runnable)->queue, *work);
  return CUDA_SUCCESS;
}

/* The rights were checked at capture. Memory that has gone since then makes the work fault. */
CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
  ENTER_CONTEXT;
  if (resolve(stream)->capture) not_implemented("cuGraphLaunch inside a capture");
  for (struct work *work = runnable->queue.first; work; work = work->next) TRY(submit(resolve(stream), *work));
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return discard(&graph->queue); }
CUresult cuGraphExecDestroy(CUgraphExec runnable) { return discard(&runnable->queue); }
