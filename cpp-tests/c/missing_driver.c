// With no usable CUDA driver the library still loads, and each way in says what is missing.
// The argument is a text that the message must have.
#include <millpond.h>
#include <stdio.h>
#include <string.h>

static int explained(millpond_status status, const char *expected) {
  printf("status %d: %s\n", status, millpond_last_error());
  return status == MILLPOND_NO_DRIVER && strstr(millpond_last_error(), expected) != NULL;
}

int main(int count, char **arguments) {
  millpond_allocator *allocator;
  void *block;
  if (count != 2) return 2;
  const char *expected = arguments[1];
  const int all_explained = explained(millpond_create(NULL, &allocator), expected) &&
                            explained(millpond_default(0, &allocator), expected) &&
                            explained(millpond_default_pinned(&allocator), expected) &&
                            explained(millpond_malloc_async(&block, 1, NULL), expected);
  const int simulator_works = millpond_create("driver=sim", &allocator) == MILLPOND_OK &&
                              millpond_destroy(allocator) == MILLPOND_OK;
  return all_explained && simulator_works ? 0 : 1;
}
