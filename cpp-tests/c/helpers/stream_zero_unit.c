// C compiled for per-thread default streams.
#include <millpond.h>

millpond_status per_thread_c_allocate_and_free(millpond_allocator *allocator) {
  void *block;
  const millpond_status status = millpond_allocate(allocator, 1, 0, 0, &block);
  return status != MILLPOND_OK ? status : millpond_free(allocator, block, NULL);
}
