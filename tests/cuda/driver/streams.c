/* Streams. Work runs as soon as all before it is done: in the call that submits it, or else in a thread. */
#include "stand_in.h"
#include <errno.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

CUstream streams;
static pthread_cond_t submitted = PTHREAD_COND_INITIALIZER;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

/* Waiting is polling, because the awaited stream may be another process's. */
static void pause_briefly(void) {
  pthread_mutex_unlock(&mutex);
  usleep(500);
  pthread_mutex_lock(&mutex);
}

static CUstream new_stream(int priority) {
  CUstream stream = malloc(sizeof *stream);
  *stream = (struct CUstream_st){.device = current, .priority = priority, .next = streams};
  return streams = stream;
}

CUstream resolve(CUstream stream) {
  static CUstream defaults[MAX_CARDS];
  if (stream == CU_STREAM_PER_THREAD) not_implemented("the per-thread default stream");
  if (stream && stream != CU_STREAM_LEGACY) return stream;
  return defaults[current] = defaults[current] ?: new_stream(0);
}

bool reached(struct mark mark) {
  struct slot *slot = &slots[mark.stream];
  return slot->count >= mark.count || (kill(slot->process, 0) && errno == ESRCH);
}

static bool finish(struct work *work) {
  if (fault) return true;
  if (work->kind == WAIT) return reached(work->awaited);
  if (work->kind == DELAY) return now() >= (work->ends = work->ends ?: now() + (int64_t)work->size);
  if (!move_bytes(work)) fault_the_card();
  return true;
}

/* Does all that can be done now, and says whether anything is left. */
static bool advance(void) {
  bool moved = true, left = false;
  while (moved) {
    moved = left = false;
    for (CUstream stream = streams; stream; stream = stream->next) {
      for (struct work *work; (work = stream->queue.first) && finish(work); moved = true) {
        stream->queue.first = work->next;
        slots[stream->submitted.stream].count++;
        if (work->staged) free((void *)work->source);
        free(work);
      }
      left |= stream->queue.first != NULL;
    }
  }
  return left;
}

static void *keep_advancing(void *unused) {
  pthread_mutex_lock(&mutex);
  for (;;) advance() ? pause_briefly() : (void)pthread_cond_wait(&submitted, &mutex);
  return NULL;
}

void append(struct queue *queue, struct work work) {
  work.next = NULL;
  struct work *added = memcpy(malloc(sizeof work), &work, sizeof work);
  *(queue->first ? &queue->last->next : &queue->first) = added;
  queue->last = added;
}

CUresult submit(CUstream stream, struct work work) {
  static pthread_t thread;
  if (stream->capture) {
    REQUIRE(!stream->capture->invalid, STREAM_CAPTURE_INVALIDATED);
    stream->unjoined = true;
    work.after = stream->last_nodes;
    append(&stream->capture->queue, work);
    return stream->last_nodes = (struct nodes){{stream->capture->queue.last}, 1}, CUDA_SUCCESS;
  }
  stream->submitted = (struct mark){stream->submitted.stream ?: new_slot(), stream->submitted.count + 1};
  append(&stream->queue, work);
  if (!advance()) return CUDA_SUCCESS;
  if (!thread && pthread_create(&thread, NULL, keep_advancing, NULL)) abort();
  pthread_cond_signal(&submitted);
  return CUDA_SUCCESS;
}

CUresult wait_for(struct mark mark) {
  while (advance(), !reached(mark)) pause_briefly();
  return fault;
}

CUresult wait_for_device(int device) {
  for (CUstream stream = streams; stream; stream = stream->next)
    if (stream->device == device) TRY(wait_for(stream->submitted));
  return fault;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  ENTER_CONTEXT;
  if (flags != CU_STREAM_NON_BLOCKING) not_implemented("a stream that synchronizes with the default stream");
  return *stream = new_stream(priority), CUDA_SUCCESS;
}

static CUresult may_ask_about(CUstream stream) {
  return stream->capture ? invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : unsafe_call();
}

CUresult cuStreamQuery(CUstream stream) {
  ENTER_CONTEXT;
  TRY(may_ask_about(resolve(stream)));
  return reached(resolve(stream)->submitted) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_CONTEXT;
  return may_ask_about(resolve(stream)) ?: wait_for(resolve(stream)->submitted);
}

CUresult cuCtxSynchronize(void) {
  ENTER_CONTEXT;
  CUresult refusal = CUDA_SUCCESS;
  for (CUstream stream = streams; stream; stream = stream->next)
    if (stream->device == current && stream->capture)
      refusal = invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return refusal ?: wait_for_device(current);
}
