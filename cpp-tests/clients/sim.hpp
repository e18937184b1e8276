// What the adaptors' tests share: simulated streams, and checks of how an adaptor orders memory.
#pragma once

#include <cstdint>
#include <functional>
#include <millpond/allocator.hpp>

#include "support/check.hpp"

namespace sim {

/// The size of the block that the checks below expect an adaptor to take.
constexpr std::size_t bytes = 4096;

using take = std::function<void*()>;
using give_back = std::function<void(void*)>;

/// Puts the process's default allocators on the simulator.
inline void use_for_defaults() { CHECK_OK(millpond_configure_defaults("driver=sim")); }

inline millpond::allocator make(const std::string& options = "memory=device") {
  return millpond::allocator::create("driver=sim," + options);
}

inline millpond_stream new_stream(int device = 0) {
  millpond_stream stream;
  CHECK_OK(millpond_sim_stream_create(device, MILLPOND_SIM_NON_BLOCKING, &stream));
  return stream;
}

inline bool is_aligned(const void* block, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(block) % alignment == 0;
}

inline void check_no_hazard() {
  std::size_t count;
  char* report;
  CHECK_OK(millpond_sim_take_hazards(&count, &report));
  if (count != 0) FAIL(report);
  millpond_string_free(report);
}

/// Frees a block on a stream that has a write to it pending, and returns its address.
inline void* leave_pending(const millpond::allocator& source, millpond_stream stream) {
  CHECK_OK(millpond_sim_hold(stream));
  void* block = source.allocate(bytes, stream);
  CHECK_OK(millpond_sim_write(stream, block, bytes, "the earlier owner"));
  source.deallocate(block, stream);
  return block;
}

/// Checks that both calls are on `stream`: only there can a block with work pending be had again.
inline void check_follows(millpond_stream stream, const millpond::allocator& source,
                          const take& allocate, const give_back& deallocate) {
  void* const pending = leave_pending(source, stream);
  void* const block = allocate();
  CHECK_EQ(block, pending);
  CHECK_OK(millpond_sim_write(stream, block, bytes, "the adaptor's user"));
  deallocate(block);

  const millpond_stream other = new_stream();
  void* const strangers = source.allocate(bytes, other);
  CHECK_OK(millpond_sim_write(other, strangers, bytes, "a stranger"));
  void* const again = source.allocate(bytes, stream);
  CHECK_EQ(again, block);
  source.deallocate(strangers, other);
  source.deallocate(again, stream);
  CHECK_OK(millpond_sim_run(stream));
  check_no_hazard();
}

/// Checks that the calls act as cudaMalloc and cudaFree do, without making the host wait.
inline void check_suits_any_stream(const millpond::allocator& source, const take& allocate,
                                   const give_back& deallocate) {
  const millpond_stream reader = new_stream();
  leave_pending(source, MILLPOND_STREAM_LEGACY);
  void* const block = allocate();
  CHECK_OK(millpond_sim_hold(reader));
  CHECK_OK(millpond_sim_read(reader, block, bytes, "a stream that the adaptor was never told of"));
  CHECK_OK(millpond_sim_run(MILLPOND_STREAM_LEGACY));
  deallocate(block);

  void* const next = allocate();
  CHECK_NE(next, block);
  void* const on_legacy = source.allocate(bytes, MILLPOND_STREAM_LEGACY);
  CHECK_NE(on_legacy, block);
  source.deallocate(on_legacy, MILLPOND_STREAM_LEGACY);
  deallocate(next);
  CHECK_EQ(source.stats().host_waits, 0u);
  CHECK_EQ(source.stats().live_blocks, 0u);
  CHECK_OK(millpond_sim_run(reader));
  check_no_hazard();
}

/// Checks what all the adaptors with a default allocator promise about sharing and equality.
template <class Adaptor>
void check_binds_the_current_device() {
  CHECK_OK(millpond_sim_set_device(0));
  const Adaptor first, twin;
  CHECK_OK(millpond_sim_set_device(1));
  const Adaptor second, own(make());
  CHECK(first.get_allocator() == millpond::allocator::default_for(0));
  CHECK(second.get_allocator() == millpond::allocator::default_for(1));
  CHECK(first == twin);
  CHECK(first != second);
  CHECK(own != second);
  CHECK(own == Adaptor(own.get_allocator()));
}

}  // namespace sim
