/* Lists of address ranges. */
#include "common.h"
#include <sys/mman.h>

struct range *add_range(struct range **list, char *start, size_t size, intptr_t owner) {
  struct range *range = malloc(sizeof *range);
  *range = (struct range){.start = start, .size = size, .owner = owner, .next = *list};
  return *list = range;
}

void drop_range(struct range **list, struct range *range) {
  while (*list != range) list = &(*list)->next;
  *list = range->next;
  free(range);
}

struct range *overlapping(struct range *list, const char *start, size_t size) {
  while (list && (list->start >= start + size || list->start + list->size <= start)) list = list->next;
  return list;
}

struct range *starting_at(struct range *list, const char *start) {
  struct range *range = overlapping(list, start, 1);
  return range && range->start == start ? range : NULL;
}

bool tiled(struct range *list, const char *start, size_t size) {
  const char *end = start + size;
  for (struct range *range; start < end && (range = starting_at(list, start));) start += range->size;
  return start == end;
}

void *empty_space(void *start, size_t size, int flags) {
  return mmap(start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}
