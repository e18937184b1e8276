// A shared object with hidden symbols that uses the default allocator. It is built twice.
#pragma GCC visibility push(hidden)
#include <millpond.h>
#pragma GCC visibility pop

#define EXPORTED __attribute__((visibility("default")))

EXPORTED millpond_status plugin_allocate(void **out, millpond_stream stream) {
  return millpond_malloc_async(out, 1000, stream);
}

EXPORTED millpond_status plugin_free(void *ptr, millpond_stream stream) {
  return millpond_free_async(ptr, stream);
}
