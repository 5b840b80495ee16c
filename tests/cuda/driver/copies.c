/* Copies and fills. A device address has nothing behind it for the host: bytes go through the cards' file. */
#include "stand_in.h"
#include <sys/param.h>
#include <unistd.h>

enum { READ = CU_MEM_ACCESS_FLAGS_PROT_READ, WRITE = CU_MEM_ACCESS_FLAGS_PROT_READWRITE };

static bool may(int device, int right, const char *start, size_t size) {
  for (const char *end = start + size; device != HOST && start < end;) {
    struct range *mapping = overlapping(mappings, start, 1);
    if (!mapping) return false;
    /* A copy reaches a plain allocation from any device, through the host if need be. */
    if (!((struct handle *)mapping->owner)->classic && (mapping->access[device] & right) != right) return false;
    start = mapping->start + mapping->size;
  }
  return true;
}

bool has_rights(const struct work *work) {
  return may(work->writer, WRITE, work->target, work->size) && may(work->reader, READ, work->source, work->size);
}

static bool transfer(const char *address, char *host, size_t size, bool to_card) {
  while (size) {
    struct range *mapping = overlapping(mappings, address, 1);
    off_t offset = ((struct handle *)mapping->owner)->memory->offset + (address - mapping->start);
    size_t most = MIN(size, (size_t)(mapping->start + mapping->size - address));
    ssize_t moved = to_card ? pwrite(cards, host, most, offset) : pread(cards, host, most, offset);
    if (moved <= 0) return false;
    ((struct handle *)mapping->owner)->memory->writes += to_card;
    address += moved, host += moved, size -= moved;
  }
  return true;
}

bool move_bytes(const struct work *work) {
  static uint64_t buffer[1 << 15];
  if (!has_rights(work)) return false;
  if (work->kind == COPY && work->reader == HOST && work->writer == HOST)
    return memmove(work->target, work->source, work->size);
  if (work->kind == COPY && work->reader == HOST) return transfer(work->target, (char *)work->source, work->size, true);
  if (work->writer == HOST) return transfer(work->source, work->target, work->size, false);
  for (size_t i = 0; work->kind == FILL && 8 * i < MIN(work->size, sizeof buffer); i++) buffer[i] = work->word;
  for (size_t done = 0; done < work->size; done += sizeof buffer) {
    size_t size = MIN(sizeof buffer, work->size - done);
    if (work->kind == COPY && !transfer(work->source + done, (char *)buffer, size, false)) return false;
    if (!transfer(work->target + done, (char *)buffer, size, true)) return false;
  }
  return true;
}

/* It stays the same while a range has the same memory and rights, and this process writes none of that. */
uint64_t gpucts_stand_in_edition(const char *start, size_t size) {
  LOCK_UNTIL_RETURN(mutex);
  uint64_t edition = 1;
  for (const char *end = start + size; start < end;) {
    struct range *mapping = overlapping(mappings, start, 1);
    if (!mapping) return 0;
    struct memory *memory = ((struct handle *)mapping->owner)->memory;
    uint64_t parts[] = {memory->offset + (start - mapping->start), memory->writes, mapping->access[current < 0 ? 0 : current]};
    for (int i = 0; i < 3; i++) edition = (edition ^ parts[i] ^ edition >> 29) * 0x9e3779b97f4a7c15;
    start = mapping->start + mapping->size;
  }
  return edition;
}

/* Whose rights count at an address: those of the stream's device, or those of the memory's own. */
static int user_of(const void *address, CUstream stream, bool by_owner) {
  struct range *mapping = overlapping(mappings, address, 1);
  if (mapping && by_owner) return device_of(((struct handle *)mapping->owner)->memory);
  return mapping || overlapping(reservations, address, 1) ? stream->device : HOST;
}

/* As on a card, a copy from pageable memory takes its bytes at once, and a copy to it waits. */
CUresult copy(void *target, const void *source, size_t size, CUstream stream, bool wait, bool by_owners) {
  ENTER_CONTEXT;
  stream = resolve(stream);
  if (!size) return CUDA_SUCCESS;
  struct work work = {COPY, target, source, size, user_of(target, stream, by_owners), user_of(source, stream, by_owners)};
  REQUIRE(target && source && has_rights(&work), INVALID_VALUE);
  if (stream->capture) return submit(stream, work);
  wait |= work.writer == HOST && !overlapping(pinned, target, 1);
  if (!wait && work.reader == HOST && !overlapping(pinned, source, 1) && !reached(stream->submitted))
    work.source = memcpy(malloc(size), source, size), work.staged = true;
  TRY(submit(stream, work));
  return wait ? wait_for(stream->submitted) : CUDA_SUCCESS;
}

CUresult fill(void *target, uint64_t value, size_t width, size_t count, CUstream stream) {
  ENTER_CONTEXT;
  stream = resolve(stream);
  struct work work = {FILL, target, .size = width * count, .writer = stream->device, .reader = HOST};
  for (size_t at = 0; at < sizeof work.word; at += width) memcpy((char *)&work.word + at, &value, width);
  REQUIRE(has_rights(&work), INVALID_VALUE);
  return submit(stream, work);
}

/* The driver's calls say which side is the device, so a stray address there is not taken for the host's. */
static CUresult with_device(CUdeviceptr address, size_t size) {
  ENTER_CONTEXT;
  REQUIRE(!size || overlapping(mappings, (char *)address, 1), INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void *source, size_t size) {
  return with_device(target, size) ?: copy((void *)target, source, size, NULL, true, false);
}

CUresult cuMemcpyDtoH(void *target, CUdeviceptr source, size_t size) {
  return with_device(source, size) ?: copy(target, (void *)source, size, NULL, true, false);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
  return with_device(target, size) ?: copy((void *)target, source, size, stream, false, false);
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
  return with_device(source, size) ?: copy(target, (void *)source, size, stream, false, false);
}

CUresult cuMemsetD32(CUdeviceptr target, unsigned word, size_t count) { return fill((void *)target, word, 4, count, NULL); }
