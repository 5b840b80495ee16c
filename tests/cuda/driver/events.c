/* Events. One that other processes may open keeps its mark in a slot that they can read. */
#include "stand_in.h"
#include <unistd.h>

struct CUevent_st {
  int device;
  struct slot own, *slot;
  uint64_t capture; /* the id of the capture in which it was last recorded */
  CUstream captured_on;
  struct nodes last_nodes;
};

static struct mark mark_of(CUevent event) { return (struct mark){event->slot->stream, event->slot->count}; }

static CUgraph capture_of(CUevent event) {
  CUgraph capture = event->capture ? event->captured_on->capture : NULL;
  return capture && capture->id == event->capture ? capture : NULL;
}

static CUresult new_event(CUevent *event, uint32_t shared_slot) {
  *event = calloc(1, sizeof **event);
  (*event)->device = current;
  (*event)->slot = shared_slot ? &slots[shared_slot] : &(*event)->own;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  ENTER_CONTEXT;
  REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
  return new_event(event, flags & CU_EVENT_INTERPROCESS ? new_slot() : 0);
}

CUresult cuEventDestroy(CUevent event) {
  ENTER;
  return free(event), CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER_CONTEXT;
  stream = resolve(stream);
  REQUIRE(event && event->device == stream->device, INVALID_HANDLE);
  REQUIRE(!stream->capture || !stream->capture->invalid, STREAM_CAPTURE_INVALIDATED);
  event->capture = stream->capture ? stream->capture->id : 0;
  event->captured_on = stream;
  event->last_nodes = stream->last_nodes;
  event->slot->count = 0; /* so that no reader pairs the new stream with the old count */
  event->slot->stream = stream->submitted.stream;
  event->slot->count = stream->submitted.count;
  return CUDA_SUCCESS;
}

static CUresult may_ask_about(CUevent event) {
  REQUIRE(event, INVALID_HANDLE);
  if (capture_of(event)) return invalidate(capture_of(event), CUDA_ERROR_CAPTURED_EVENT);
  REQUIRE(!event->capture, INVALID_VALUE);
  return unsafe_call();
}

CUresult cuEventQuery(CUevent event) {
  ENTER;
  return may_ask_about(event) ?: reached(mark_of(event)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER;
  return may_ask_about(event) ?: wait_for(mark_of(event));
}

/* A stream that waits for a captured event joins the capture. A graph runs in the order of capture. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  ENTER_CONTEXT;
  if (flags) not_implemented("cuStreamWaitEvent for an external event");
  stream = resolve(stream);
  CUgraph capture = capture_of(event);
  REQUIRE(capture || !event->capture, INVALID_VALUE);
  if (stream->capture && !capture && event->captured_on)
    return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  if (stream->capture && capture && capture != stream->capture)
    return invalidate(stream->capture, invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
  if (!capture) return submit(stream, (struct work){WAIT, .awaited = mark_of(event)});
  REQUIRE(!capture->invalid, STREAM_CAPTURE_INVALIDATED);
  stream->capture = capture;
  add_nodes(&stream->last_nodes, &event->last_nodes);
  stream->unjoined |= event->captured_on != capture->origin && event->captured_on->unjoined;
  event->captured_on->unjoined &= event->captured_on == stream;
  return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
  ENTER_CONTEXT;
  REQUIRE(event->slot != &event->own, INVALID_HANDLE);
  *(uint32_t *)memset(handle, 0, sizeof *handle) = event->slot - slots;
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle) {
  ENTER_CONTEXT;
  uint32_t slot;
  memcpy(&slot, &handle, sizeof slot);
  REQUIRE(slot, INVALID_VALUE);
  REQUIRE(slots[slot].process != getpid(), INVALID_CONTEXT);
  return new_event(event, slot);
}
