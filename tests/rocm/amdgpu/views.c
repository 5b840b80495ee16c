/* The host's mappings of buffers. As in the kernel, each keeps its buffer alive, even without any rights. */
#include "amdgpu.h"

enum { OFFSET_BITS = 40 };

static struct range *views; /* the owner is a buffer */

uint64_t mmap_offset(struct buffer *buffer) { return (uint64_t)buffer->number << OFFSET_BITS; }

static void hold(struct buffer *buffer, char *start, char *end) {
  if (start < end) buffer->references++, add_range(&views, start, end - start, (intptr_t)buffer);
}

void *add_view(void *start, size_t size, int rights, int flags, uint64_t offset) {
  struct buffer *buffer = numbered(offset >> OFFSET_BITS);
  offset %= 1ull << OFFSET_BITS;
  if (!buffer || buffer->borrowed || offset + size > buffer->size) return errno = EINVAL, MAP_FAILED;
  char *view = map_to_host(buffer, offset, start, size, rights, flags);
  if (view != MAP_FAILED) hold(buffer, view, view + size);
  return view;
}

void drop_views(char *start, size_t size) {
  for (struct range *view; (view = overlapping(views, start, size));) {
    struct buffer *buffer = (struct buffer *)view->owner;
    hold(buffer, view->start, start), hold(buffer, start + size, view->start + view->size);
    drop_range(&views, view);
    release_buffer(buffer);
  }
}
