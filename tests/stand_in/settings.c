/* What the environment asks of a stand-in, and how it refuses what it cannot do. */
#include "common.h"
#include <stdio.h>

void not_implemented(const char *what) {
  fprintf(stderr, "gpucts stand-in: %s is not implemented\n", what);
  abort();
}

long setting(const char *variable, long otherwise) {
  char *text = getenv(variable), *end;
  if (!text) return otherwise;
  long number = strtol(text, &end, 10);
  if (end > text && !*end && number >= 0) return number;
  fprintf(stderr, "gpucts stand-in: %s=%s is not a whole number\n", variable, text);
  abort();
}

int visible_cards(const char *variable, int usual_count, int cards[MAX_CARDS]) {
  int present = setting("GPUCTS_STAND_IN_CARDS", usual_count), count = 0;
  for (char *next = getenv(variable) ?: "0,1,2,3,4,5,6,7"; *next && count < MAX_CARDS; next += *next == ',') {
    const char *start = next;
    long card = strtol(start, &next, 10);
    if (next == start || card < 0 || card >= present || card >= MAX_CARDS) break;
    cards[count++] = card;
  }
  return count;
}
