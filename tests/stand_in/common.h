/* What the stand-ins for AMD's kernel driver and for CUDA have in common. */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CARDS = 8 };

#pragma GCC visibility push(hidden) /* a preloaded library would lend these names to all others */

/* Ends the process with a message that names what was asked of the stand-in. */
_Noreturn void not_implemented(const char *what);

/* The number in an environment variable. */
long setting(const char *variable, long otherwise);

/* Fills `cards` with those of GPUCTS_STAND_IN_CARDS that `variable` leaves visible, and counts them. */
int visible_cards(const char *variable, int usual_count, int cards[MAX_CARDS]);

static inline void unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
#define LOCK_UNTIL_RETURN(mutex) \
  __attribute__((cleanup(unlock))) pthread_mutex_t *locked = (pthread_mutex_lock(&mutex), &mutex)

/* A reservation, a handle or a mapping, in a list of its kind. */
struct range {
  char *start;
  size_t size;
  intptr_t owner; /* whatever keeps its memory alive */
  int access[MAX_CARDS + 1];
  struct range *next;
};
struct range *add_range(struct range **list, char *start, size_t size, intptr_t owner);
void drop_range(struct range **list, struct range *range);
struct range *overlapping(struct range *list, const char *start, size_t size);
struct range *starting_at(struct range *list, const char *start);
/* Whether whole ranges, end to end, make up exactly this span. */
bool tiled(struct range *list, const char *start, size_t size);

/* Address space with nothing behind it, or MAP_FAILED. */
void *empty_space(void *start, size_t size, int flags);
#pragma GCC visibility pop
