/* Buffer objects. Those of a card are pieces of the file that the CUDA stand-in uses too, so all processes of
 * a run share the cards, and a buffer costs its process neither a descriptor nor address space. */
#include "amdgpu.h"
#include "../../cuda/driver/stand_in.h"

enum { METADATA_BYTES = 512 };

static struct buffer **buffers;
static uint32_t buffer_count = 1; /* no handle is 0 */

void open_card_memory(void) { open_cards(); }
size_t available_on(int card) { return free_bytes(card); }
struct buffer *numbered(uint32_t number) { return number && number < buffer_count ? buffers[number] : NULL; }

static struct buffer *add_buffer(struct buffer wanted) {
  uint32_t number = 1;
  while (numbered(number)) number++;
  if (number == buffer_count) buffers = realloc(buffers, ++buffer_count * sizeof *buffers);
  wanted.number = number, wanted.references = 1;
  return memcpy(buffers[number] = malloc(sizeof wanted), &wanted, sizeof wanted);
}

struct buffer *new_buffer(int card, size_t size, char *borrowed) {
  if (card != ON_HOST) {
    struct memory *memory = new_memory(card, size);
    return memory ? add_buffer((struct buffer){.card = card, .size = size, .memory = memory}) : NULL;
  }
  char *host = borrowed ?: plain_mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return host == MAP_FAILED ? NULL : add_buffer((struct buffer){.card = card, .size = size, .host = host, .borrowed = borrowed});
}

void release_buffer(struct buffer *buffer) {
  if (--buffer->references) return;
  if (buffer->memory) release_memory(buffer->memory);
  else if (!buffer->borrowed) plain_munmap(buffer->host, buffer->size);
  buffers[buffer->number] = NULL;
  free(buffer);
}

int export_buffer(struct buffer *buffer) {
  if (!buffer->memory) not_implemented("a dma-buf of host memory");
  return export_memory(buffer->memory);
}

struct buffer *import_buffer(int fd) {
  struct memory *memory = import_memory(fd);
  if (!memory) return NULL;
  for (uint32_t number = 1; number < buffer_count; number++)
    if (buffers[number] && buffers[number]->memory == memory)
      return release_memory(memory), buffers[number]->references++, buffers[number];
  return add_buffer((struct buffer){.card = memory->card, .size = memory->size, .memory = memory});
}

void *map_to_host(struct buffer *buffer, size_t offset, void *start, size_t size, int rights, int flags) {
  if (buffer->memory) return plain_mmap(start, size, rights, flags, cards, buffer->memory->offset + offset);
  /* From a size of 0, mremap makes a second view of shared pages. */
  void *view = mremap(buffer->host + offset, 0, size, MREMAP_MAYMOVE | (flags & MAP_FIXED ? MREMAP_FIXED : 0), start);
  return view == MAP_FAILED || mprotect(view, size, rights) ? MAP_FAILED : view;
}

void read_buffer(struct buffer *buffer, size_t offset, void *target, size_t size) {
  if (buffer->host) memmove(target, buffer->host + offset, size);
  else if (pread(cards, target, size, buffer->memory->offset + offset) != size) abort();
}

void write_buffer(struct buffer *buffer, size_t offset, const void *source, size_t size) {
  buffer->writes++;
  if (buffer->host) memmove(buffer->host + offset, source, size);
  else if (pwrite(cards, source, size, buffer->memory->offset + offset) != size) abort();
}

/* Every process sees a buffer's metadata. It lies before the first card, where no two pieces share a place. */
void keep_metadata(struct buffer *buffer, void *data, size_t size, bool write) {
  off_t place = buffer->memory->offset / GRANULE * METADATA_BYTES;
  if (size > METADATA_BYTES || (write ? pwrite(cards, data, size, place) : pread(cards, data, size, place)) != size) abort();
}
