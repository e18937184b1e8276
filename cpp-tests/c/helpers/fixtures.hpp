// What the tests of the C interface and of the buffers share.
#pragma once

#include <millpond/allocator.hpp>

#include <memory>
#include <string>
#include <vector>

#include "support/check.hpp"

/// Checks that a C call fails with this status, and with a message that has this text.
#define CHECK_FAILS(status, text, ...)                        \
  do {                                                        \
    CHECK_EQ(int(__VA_ARGS__), int(status));                  \
    CHECK_CONTAINS(std::string(millpond_last_error()), text); \
  } while (false)

constexpr std::size_t KiB = 1024, MiB = 1024 * KiB;

inline millpond::allocator simulated(const std::string& options = "") {
  return millpond::allocator::create("driver=sim" + (options.empty() ? "" : "," + options));
}

inline millpond_stream simulated_stream(int device = 0) {
  millpond_stream stream = nullptr;
  CHECK_OK(millpond_sim_stream_create(device, MILLPOND_SIM_NON_BLOCKING, &stream));
  return stream;
}

/// A stream whose work stays pending.
inline millpond_stream busy_stream() {
  const millpond_stream stream = simulated_stream();
  CHECK_OK(millpond_sim_hold(stream));
  return stream;
}

/// The checker's findings since the last call; empty if it has none.
inline std::string hazards() {
  std::size_t count = 0;
  char* report = nullptr;
  CHECK_OK(millpond_sim_take_hazards(&count, &report));
  const std::string text = report;
  millpond_string_free(report);
  CHECK_EQ(count == 0, text.empty());
  return text;
}

inline std::uint64_t simulated_calls(const char* function = nullptr) {
  std::uint64_t calls = 0;
  CHECK_OK(millpond_sim_driver_calls(function, &calls));
  return calls;
}

/// Collects what goes to the message sink, for as long as it lives.
struct captured_messages {
  std::string text;

  captured_messages() {
    const auto append = [](void* user, const char* message) {
      static_cast<std::string*>(user)->append(message).append("\n");
    };
    millpond_set_message_sink(append, &text, nullptr);
  }
  ~captured_messages() { millpond_set_message_sink(nullptr, nullptr, nullptr); }
};
