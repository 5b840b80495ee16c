/* Each card's page table, and every access that a card makes through it. */
#include "amdgpu.h"
#include <search.h>

enum { PAGE = 4096, PIECE = 1 << 18 };

struct mapping {
  uint64_t start, size, offset, serial;
  int card, rights;
  bool by_gem;
  struct buffer *buffer;
  struct mapping *next; /* of the same buffer */
};
static void *tables[CARDS];

static int compare(const void *first, const void *second) {
  const struct mapping *a = first, *b = second;
  return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static struct mapping *find(int card, uint64_t start, size_t size) {
  struct mapping **found = tfind(&(struct mapping){start, size}, &tables[card], compare);
  return found ? *found : NULL;
}

int map_pages(int card, struct buffer *buffer, uint64_t start, size_t size, size_t offset, int rights, bool by_gem) {
  static uint64_t serial;
  if ((start | size | offset) % PAGE || !size || offset + size > buffer->size || find(card, start, size)) return EINVAL;
  struct mapping *mapping = malloc(sizeof *mapping);
  *mapping = (struct mapping){start, size, offset, ++serial, card, rights, by_gem, buffer, buffer->mappings};
  tsearch(buffer->mappings = mapping, &tables[card], compare);
  return 0;
}

int unmap_pages(int card, struct buffer *buffer, uint64_t start) {
  struct mapping **link = &buffer->mappings, *mapping;
  while ((mapping = *link) && (mapping->card != card || mapping->start != start)) link = &mapping->next;
  if (!mapping) return ENOENT;
  *link = mapping->next;
  tdelete(mapping, &tables[card], compare);
  free(mapping);
  return 0;
}

void unmap_gem_pages(int card, struct buffer *buffer) {
  for (struct mapping *mapping = buffer->mappings, *next; mapping; mapping = next) {
    next = mapping->next;
    if (mapping->card == card && mapping->by_gem) unmap_pages(card, buffer, mapping->start);
  }
}

/* Where an address leads, and for how many bytes. After a fault it leads nowhere. */
struct place { struct buffer *buffer; size_t offset, left; };

static struct place reach(int card, uint64_t address, int right) {
  struct mapping *mapping = find(card, address, 1);
  if (!mapping || !(mapping->rights & right)) report_fault(card, address, mapping && mapping->rights);
  if (faulted) return (struct place){0};
  return (struct place){mapping->buffer, mapping->offset + address - mapping->start, mapping->start + mapping->size - address};
}

void load(int card, void *target, uint64_t source, size_t size) {
  for (size_t done = 0, part; done < size; done += part) {
    struct place from = reach(card, source + done, READABLE);
    if (!(part = LESSER(from.left, size - done))) return;
    read_buffer(from.buffer, from.offset, (char *)target + done, part);
  }
}

void store(int card, uint64_t target, const void *source, size_t size) {
  for (size_t done = 0, part; done < size; done += part) {
    struct place to = reach(card, target + done, WRITABLE);
    if (!(part = LESSER(to.left, size - done))) return;
    write_buffer(to.buffer, to.offset, (const char *)source + done, part);
  }
}

static char staging[PIECE];

void copy_bytes(int card, uint64_t target, uint64_t source, size_t size) {
  for (size_t done = 0, part; done < size; done += part) {
    struct place from = reach(card, source + done, READABLE), to = reach(card, target + done, WRITABLE);
    if (!(part = LESSER(LESSER(from.left, to.left), size - done))) return;
    if (from.buffer->host) {
      write_buffer(to.buffer, to.offset, from.buffer->host + from.offset, part);
    } else if (to.buffer->host) {
      read_buffer(from.buffer, from.offset, to.buffer->host + to.offset, part);
    } else {
      read_buffer(from.buffer, from.offset, staging, part = LESSER(part, PIECE));
      write_buffer(to.buffer, to.offset, staging, part);
    }
  }
}

void fill_bytes(int card, uint64_t target, size_t size, const void *pattern, size_t width) {
  size_t part = LESSER(size, PIECE / width * width);
  for (size_t done = 0; done < part; done += width) memcpy(staging + done, pattern, width);
  for (size_t done = 0; done < size; done += part) store(card, target + done, staging, LESSER(part, size - done));
}

void *in_host_memory(int card, uint64_t address, int right) {
  struct place place = reach(card, address, right);
  if (faulted) return memset(staging, 0, PAGE);
  if (!place.buffer->host) not_implemented("a ring or a signal in a card's memory");
  return place.buffer->host + place.offset;
}

/* For the suite: a number that changes when this process remaps the range, or has a card write to it. */
uint64_t gpucts_stand_in_edition(uint64_t start, size_t size) {
  LOCK_UNTIL_RETURN(driver_mutex);
  uint64_t edition = 1;
  for (int card = 0; card < CARDS; card++) {
    struct mapping *mapping;
    for (uint64_t at = start; at < start + size && (mapping = find(card, at, 1)); at = mapping->start + mapping->size) {
      edition = (edition ^ mapping->serial ^ edition >> 29) * 0x9e3779b97f4a7c15;
      edition = (edition ^ mapping->buffer->writes ^ edition >> 29) * 0x9e3779b97f4a7c15;
    }
  }
  return edition;
}
