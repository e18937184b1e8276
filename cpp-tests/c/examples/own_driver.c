// Runs Millpond on a driver of one's own: here a device that finishes its work at once, and whose
// memory is the host's. A real one would forward each function to its runtime.
#define _POSIX_C_SOURCE 200112L

#include <millpond.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEVICE_BYTES = 64 << 20, DRIVER_OUT_OF_MEMORY = 2 };

// The program has one thread. With more, this would need a lock.
struct device {
  size_t used_bytes;
  int allocations;
};

static int allocate(void *user, millpond_memory memory, size_t bytes, void **out) {
  struct device *device = user;
  (void)memory;
  if (bytes > DEVICE_BYTES - device->used_bytes) return DRIVER_OUT_OF_MEMORY;
  if (posix_memalign(out, 256, bytes) != 0) return DRIVER_OUT_OF_MEMORY;
  device->used_bytes += bytes;
  device->allocations += 1;
  return 0;
}

static int deallocate(void *user, millpond_memory memory, void *ptr, size_t bytes) {
  struct device *device = user;
  (void)memory;
  free(ptr);
  device->used_bytes -= bytes;
  return 0;
}

static int memory_info(void *user, millpond_memory memory, uint64_t *free_bytes, uint64_t *total) {
  const struct device *device = user;
  (void)memory;
  *free_bytes = DEVICE_BYTES - device->used_bytes;
  *total = DEVICE_BYTES;
  return 0;
}

// The handle serves as the id only because this device never recycles handles.
static int stream_id(void *user, millpond_stream stream, uint64_t *out) {
  (void)user;
  *out = (uintptr_t)stream;
  return 0;
}

// No work is ever pending, so an event has no state and nothing needs waiting for.
static int create_event(void *user, void **out) {
  (void)user;
  *out = malloc(1);
  return *out ? 0 : DRIVER_OUT_OF_MEMORY;
}

static int destroy_event(void *user, void *event) {
  (void)user;
  free(event);
  return 0;
}

static int record_event(void *user, void *event, millpond_stream stream) {
  (void)user, (void)event, (void)stream;
  return 0;
}

static int query_event(void *user, void *event, int *finished) {
  (void)user, (void)event;
  *finished = 1;
  return 0;
}

static int wait_event(void *user, millpond_stream stream, void *event) {
  (void)user, (void)stream, (void)event;
  return 0;
}

static int synchronize_event(void *user, void *event) {
  (void)user, (void)event;
  return 0;
}

static int synchronize_context(void *user) {
  (void)user;
  return 0;
}

static void must(millpond_status status) {
  if (status == MILLPOND_OK) return;
  fprintf(stderr, "%s\n", millpond_last_error());
  exit(1);
}

int main(void) {
  struct device device = {0, 0};
  const millpond_driver driver = {
      .size = sizeof driver,
      .user = &device,
      .allocate = allocate,
      .deallocate = deallocate,
      .memory_info = memory_info,
      .stream_id = stream_id,
      .create_event = create_event,
      .destroy_event = destroy_event,
      .record_event = record_event,
      .query_event = query_event,
      .wait_event = wait_event,
      .synchronize_event = synchronize_event,
      .synchronize_context = synchronize_context,
  };
  millpond_allocator *allocator;
  must(millpond_create_with_driver(&driver, "limit=50%", &allocator));

  const int blocks = 1000;
  for (int i = 0; i < blocks; ++i) {
    void *block;
    must(millpond_allocate(allocator, 100000, 0, NULL, &block));
    must(millpond_free(allocator, block, NULL));
  }
  must(millpond_destroy(allocator));

  printf("%d blocks took %d driver allocations; %zu bytes are left on the device\n", blocks,
         device.allocations, device.used_bytes);
  return device.allocations == 1 && device.used_bytes == 0 ? 0 : 1;
}
