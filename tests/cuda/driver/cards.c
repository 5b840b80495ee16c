/* The memory of all cards is one sparse memory file, which the processes of a run share.
 *
 * A piece of it is in use while some open file description has a read lock on it: that of a process that
 * holds the piece, or an exported one. So Linux keeps the count, and returns what a killed process held. */
#include "stand_in.h"
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILE_VARIABLE "GPUCTS_STAND_IN_FILE"
#define START_OF(card) (((off_t)(card) + 1) << 56)
enum { SLOTS = 1 << 22 };

static struct header {
  struct slot slots[SLOTS];
  _Atomic uint32_t slots_taken;
  off_t taken[MAX_CARDS];
  size_t counted[MAX_CARDS], added[MAX_CARDS]; /* in use at the last sweep, and taken since */
} *header;
struct slot *slots;
int cards;           /* holds this process's locks */
static int onlooker; /* holds none, and so sees all */
static struct memory *held;

/* The first process to load the library makes the cards, and its descendants inherit their path. */
__attribute__((constructor)) static void make_cards(void) {
  if (getenv(FILE_VARIABLE)) return;
  char path[64];
  sprintf(path, "/proc/%d/fd/%d", getpid(), memfd_create("gpucts-cards", 0));
  setenv(FILE_VARIABLE, path, 1);
}

static int reopen(void) {
  char path[64];
  sprintf(path, "/proc/self/fd/%d", cards);
  return open(path, O_RDWR | O_CLOEXEC);
}

void open_cards(void) {
  const char *path = getenv(FILE_VARIABLE);
  if ((cards = open(path, O_RDWR | O_CLOEXEC)) < 0 || (onlooker = reopen()) < 0 ||
      ftruncate(cards, START_OF(MAX_CARDS)) ||
      (header = mmap(NULL, sizeof *header, PROT_READ | PROT_WRITE, MAP_SHARED, cards, 0)) == MAP_FAILED) {
    fprintf(stderr, "gpucts stand-in: %s=%s cannot hold the cards' memory: %m\n", FILE_VARIABLE, path);
    abort();
  }
  slots = header->slots;
}

uint32_t new_slot(void) {
  uint32_t slot = ++header->slots_taken;
  if (slot >= SLOTS) not_implemented("a run with so many streams and shared events");
  slots[slot].process = getpid();
  return slot;
}

static bool lock(int fd, short type, off_t start, off_t size) {
  return !fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = type, .l_start = start, .l_len = size});
}

/* Any one piece in use within the span. Its length is 0 if there is none. */
static struct flock piece_in(off_t start, off_t size) {
  struct flock piece = {.l_type = F_WRLCK, .l_start = start, .l_len = size};
  if (fcntl(onlooker, F_OFD_GETLK, &piece)) abort();
  return piece.l_type == F_UNLCK ? (struct flock){0} : piece;
}

/* Counts the bytes in use, and gives the pages of all others back to the host. */
static size_t sweep(off_t start, off_t end) {
  if (start >= end) return 0;
  struct flock piece = piece_in(start, end - start);
  if (piece.l_len) return sweep(start, piece.l_start) + piece.l_len + sweep(piece.l_start + piece.l_len, end);
  if (end - start > 1) fallocate(cards, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, end - start);
  return 0;
}

static void let_others_in(int *unused) { flock(cards, LOCK_UN); }
#define ALONE_UNTIL_RETURN __attribute__((cleanup(let_others_in))) int alone = flock(cards, LOCK_EX)

size_t capacity(void) { return setting("GPUCTS_STAND_IN_MIB", 16384) * MIB; }

static size_t room(int card) {
  size_t used = sweep(START_OF(card), START_OF(card) + header->taken[card]);
  header->counted[card] = used, header->added[card] = 0;
  return used < capacity() ? capacity() - used : 0;
}

size_t free_bytes(int card) {
  ALONE_UNTIL_RETURN;
  return room(card);
}

bool claim_card(int card, bool claim) { return lock(cards, claim ? F_WRLCK : F_UNLCK, card, 1); }

static struct memory *hold(off_t offset, size_t size) {
  struct memory *memory = malloc(sizeof *memory);
  *memory = (struct memory){offset, size, offset / START_OF(0) - 1, 1, held};
  if (!lock(cards, F_RDLCK, offset, size)) abort();
  return held = memory;
}

struct memory *new_memory(int card, size_t size) {
  ALONE_UNTIL_RETURN;
  /* A sweep takes the square of the number of pieces, so it waits until it matters. */
  size_t added = header->added[card] + size;
  if ((added > 512 * MIB || header->counted[card] + added > capacity()) && size > room(card)) return NULL;
  header->added[card] += size;
  off_t offset = START_OF(card) + header->taken[card];
  header->taken[card] += size + GRANULE; /* Linux would join locks that touch */
  return hold(offset, size);
}

struct memory *find_memory(off_t offset) {
  for (struct memory *memory = held; memory; memory = memory->next)
    if (memory->offset == offset) return memory->references++, memory;
  if (offset < START_OF(0) || offset >= START_OF(MAX_CARDS)) return NULL;
  ALONE_UNTIL_RETURN;
  struct flock piece = piece_in(offset, 1);
  return piece.l_start == offset ? hold(offset, piece.l_len) : NULL;
}

void release_memory(struct memory *memory) {
  if (--memory->references) return;
  ALONE_UNTIL_RETURN;
  lock(cards, F_UNLCK, memory->offset, memory->size);
  sweep(memory->offset, memory->offset + memory->size);
  struct memory **link = &held;
  while (*link != memory) link = &(*link)->next;
  *link = memory->next;
  free(memory);
}

/* The file position says which piece the descriptor stands for. */
int export_memory(struct memory *memory) {
  int fd = reopen();
  if (fd >= 0 && (!lock(fd, F_RDLCK, memory->offset, memory->size) || lseek(fd, memory->offset, SEEK_SET) < 0)) abort();
  return fd;
}

struct memory *import_memory(int fd) {
  struct stat theirs, ours;
  if (fstat(fd, &theirs) || fstat(cards, &ours) || theirs.st_dev != ours.st_dev || theirs.st_ino != ours.st_ino)
    return NULL;
  return find_memory(lseek(fd, 0, SEEK_CUR));
}
