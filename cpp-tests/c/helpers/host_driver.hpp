// A driver table over the host's heap that keeps count and can be made to fail.
#pragma once

#include <millpond.h>

#include <cstdint>
#include <cstdlib>

struct host_driver {
  std::size_t held_bytes = 0;
  std::size_t misalignment = 0;
  int allocation_error = 0;
  int cleanups = 0;
  int context_waits = 0;

  static host_driver& of(void* user) { return *static_cast<host_driver*>(user); }

  /// Has the required functions only.
  millpond_driver table() {
    millpond_driver made{};
    made.size = sizeof made;
    made.user = this;
    made.cleanup = [](void* user) { ++of(user).cleanups; };
    made.allocate = [](void* user, millpond_memory, std::size_t bytes, void** out) {
      if (of(user).allocation_error) return of(user).allocation_error;
      *out = static_cast<char*>(std::aligned_alloc(256, bytes + 256)) + of(user).misalignment;
      of(user).held_bytes += bytes;
      return 0;
    };
    made.deallocate = [](void* user, millpond_memory, void* ptr, std::size_t bytes) {
      std::free(static_cast<char*>(ptr) - of(user).misalignment);
      of(user).held_bytes -= bytes;
      return 0;
    };
    made.memory_info = [](void* user, millpond_memory, std::uint64_t* free, std::uint64_t* total) {
      *total = 1 << 30;
      *free = *total - of(user).held_bytes;
      return 0;
    };
    made.stream_id = [](void*, millpond_stream stream, std::uint64_t* out) {
      *out = reinterpret_cast<std::uintptr_t>(stream);
      return 0;
    };
    // Events are on the heap so that LeakSanitizer sees any that is not destroyed.
    made.create_event = [](void*, void** out) { return *out = new char, 0; };
    made.destroy_event = [](void*, void* event) { return delete static_cast<char*>(event), 0; };
    made.record_event = [](void*, void*, millpond_stream) { return 0; };
    made.query_event = [](void*, void*, int* finished) { return *finished = 1, 0; };
    made.wait_event = [](void*, millpond_stream, void*) { return 0; };
    made.synchronize_event = [](void*, void*) { return 0; };
    made.synchronize_context = [](void* user) { return ++of(user).context_waits, 0; };
    return made;
  }
};
