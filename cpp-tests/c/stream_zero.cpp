// Stream 0 means what it means to the caller, in a program that mixes both kinds of build.
#include "helpers/stream_zero_unit.hpp"

extern "C" millpond_status per_thread_c_allocate_and_free(millpond_allocator*);

namespace {

/// Which default streams an allocator has seen after `work`.
std::string streams_seen(void (*work)(millpond_allocator*)) {
  const auto owner = simulated();
  work(owner.get());
  const std::string snapshot = owner.snapshot();
  return std::string(check::contains(snapshot, R"("handle":"0x1")") ? "legacy" : "") +
         (check::contains(snapshot, R"("handle":"0x2")") ? "per-thread" : "");
}

}  // namespace

TEST(each_unit_sends_its_own_stream_zero_to_the_allocator) {
  const auto from_c = [](millpond_allocator* a) { CHECK_OK(per_thread_c_allocate_and_free(a)); };
  CHECK_EQ(streams_seen(legacy_unit.allocate_and_free), "legacy");
  CHECK_EQ(streams_seen(per_thread_unit.allocate_and_free), "per-thread");
  CHECK_EQ(streams_seen(from_c), "per-thread");
}

TEST(buffers_remember_the_stream_zero_of_their_maker) {
  const auto owner = simulated();
  for (auto stream : legacy_unit.streams_of_buffers(owner)) {
    CHECK_EQ(stream, MILLPOND_STREAM_LEGACY);
  }
  for (auto stream : per_thread_unit.streams_of_buffers(owner)) {
    CHECK_EQ(stream, MILLPOND_STREAM_PER_THREAD);
  }
  CHECK(legacy_unit.class_sizes == per_thread_unit.class_sizes);
}
