// A C99 program that knows only the installed header.
#include <millpond.h>
#include <stdio.h>
#include <string.h>

int use_millpond(void) {
  millpond_allocator *allocator;
  void *block;
  millpond_stats stats;
  if (millpond_create("driver=sim", &allocator) ||
      millpond_allocate(allocator, 1000, 0, NULL, &block) ||
      millpond_get_stats(allocator, &stats, sizeof stats) ||
      millpond_free(allocator, memset(block, 1, 1000), NULL) || millpond_destroy(allocator)) {
    fprintf(stderr, "%s\n", millpond_last_error());
    return 1;
  }
  return stats.requested_bytes == 1000 ? 0 : 1;
}
