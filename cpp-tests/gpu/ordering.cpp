// Promises 2 and 3 on a real GPU: freed memory reaches another stream only behind the old work,
// and the host never waits for that work.
#include <millpond/buffer.hpp>
#include <optional>
#include <thread>

#include "gpu.hpp"

using namespace gpu;
using millpond::allocator;

// Under the limit there is room for one large block, so its next owner has to borrow it.
#define EVERY_WAY BOTH_BACKINGS, "limit=64MiB", "limit=64MiB,backing=expandable"

namespace {

void for_each_size(const std::string& options,
                   const std::function<void(const allocator&, std::size_t)>& body) {
  require();
  for (const std::size_t bytes : {4 * kib, mib, 40 * mib}) {
    check::during(std::to_string(bytes) + " bytes");
    body(allocator::create(options), bytes);
  }
}

/// Allocates from a stream that has reused its memory for a while, whose frees record no fence.
void* warm_block(const allocator& source, std::size_t bytes, cudaStream_t on) {
  for (int round = 0; round < 100; ++round) source.deallocate(source.allocate(bytes, on), on);
  return source.allocate(bytes, on);
}

void check_next_owner_is_safe(const allocator& source, std::size_t bytes, late_writer& old_work,
                              cudaStream_t on) {
  void* next = source.allocate(bytes, on);
  CHECK_EQ(old_work.harm_to(next, bytes, on), "");
  source.deallocate(next, on);
}

void on_another_thread(const std::function<void()>& body) {
  std::thread([&] {
    CHECK_CUDA(cudaSetDevice(0));
    try {
      body();
    } catch (const std::exception& error) {
      FAIL(error.what());
    }
  }).join();
}

}  // namespace

TEST(the_fixture_notices_memory_that_is_handed_on_too_early) {
  require();
  const stream a, b;
  millpond::buffer shared(mib, a);
  late_writer old_work(shared.data(), mib, a);
  CHECK_CONTAINS(old_work.harm_to(shared.data(), mib, b, 5s), "is 0xdeaddead");
}

TEST_EACH(a_stream_with_a_recycled_handle_is_a_stranger, EVERY_WAY, "policy=async") {
  for_each_size(variant, [](const allocator& source, std::size_t bytes) {
    stream a;
    void* block = warm_block(source, bytes, a);
    late_writer old_work(block, bytes, a);
    source.deallocate(block, a);
    const cudaStream_t old_handle = a;
    a.destroy();
    const stream b;
    if (b.get() != old_handle) std::puts("note: the driver did not recycle the handle");
    check_next_owner_is_safe(source, bytes, old_work, b);
  });
}

TEST_EACH(a_handle_may_be_recycled_between_allocation_and_free, EVERY_WAY) {
  for_each_size(variant, [](const allocator& source, std::size_t bytes) {
    const stream c;
    stream a;
    void* block = warm_block(source, bytes, a);
    CHECK_CUDA(cudaStreamSynchronize(a));
    a.destroy();
    const stream b;
    late_writer old_work(block, bytes, b);
    source.deallocate(block, b);
    check_next_owner_is_safe(source, bytes, old_work, c);
  });
}

TEST_EACH(each_thread_has_its_own_per_thread_stream, EVERY_WAY, "policy=async") {
  for_each_size(variant, [](const allocator& source, std::size_t bytes) {
    void* block = warm_block(source, bytes, cudaStreamPerThread);
    late_writer old_work(block, bytes, cudaStreamPerThread);
    source.deallocate(block, cudaStreamPerThread);
    on_another_thread(
        [&] { check_next_owner_is_safe(source, bytes, old_work, cudaStreamPerThread); });
  });
}

TEST_EACH(a_thread_may_free_anothers_block_and_exit_with_work_pending, EVERY_WAY) {
  for_each_size(variant, [](const allocator& source, std::size_t bytes) {
    void* block = warm_block(source, bytes, cudaStreamPerThread);
    CHECK_CUDA(cudaStreamSynchronize(cudaStreamPerThread));
    std::optional<late_writer> old_work;
    on_another_thread([&] {
      old_work.emplace(block, bytes, cudaStreamPerThread);
      source.deallocate(block, cudaStreamPerThread);
    });
    check_next_owner_is_safe(source, bytes, *old_work, cudaStreamPerThread);
  });
}

TEST_EACH(a_buffer_on_a_per_thread_stream_may_be_dropped_by_another_thread, EVERY_WAY) {
  for_each_size(variant, [](const allocator& source, std::size_t bytes) {
    std::optional<millpond::buffer> held(std::in_place, bytes, cudaStreamPerThread, source);
    late_writer old_work(held->data(), bytes, cudaStreamPerThread);
    on_another_thread([&] {
      held.reset();
      check_next_owner_is_safe(source, bytes, old_work, cudaStreamPerThread);
    });
  });
}

TEST_EACH(a_declared_use_delays_reuse_on_the_freeing_stream, EVERY_WAY, "policy=async") {
  for_each_size(variant, [](const allocator& source, std::size_t bytes) {
    const stream a, b;
    void* block = warm_block(source, bytes, a);
    order(a, b);
    late_writer old_work(block, bytes, b);
    source.declare_use(block, b);
    source.deallocate(block, a);
    check_next_owner_is_safe(source, bytes, old_work, a);
  });
}

TEST_EACH(memory_left_on_a_destroyed_stream_is_served_behind_its_work, BOTH_BACKINGS) {
  require();
  constexpr std::size_t bytes = 900 * mib;
  const auto source = allocator::create("limit=1GiB," + variant);
  const stream b;
  stream a;
  void* block = warm_block(source, bytes, a);
  late_writer old_work(block, bytes, a);
  source.deallocate(block, a);
  a.destroy();
  check_next_owner_is_safe(source, bytes, old_work, b);
  check_drains(source);
}

TEST(a_pinned_block_is_not_reused_until_its_copy_has_run) {
  require();
  const auto pinned = allocator::create("memory=pinned");
  const stream a;
  const auditor audit;
  millpond::buffer target(mib, a);
  auto* first = static_cast<std::uint32_t*>(warm_block(pinned, mib, a));
  std::fill_n(first, mib / 4, 1);
  gate busy(a);
  CHECK_CUDA(cudaMemcpyAsync(target.data(), first, mib, cudaMemcpyHostToDevice, a));
  pinned.deallocate(first, a);
  auto* second = static_cast<std::uint32_t*>(pinned.allocate(mib, a));
  std::fill_n(second, mib / 4, 2);
  busy.open();
  audit.expect(target.data(), mib, 1, a);
  CHECK_INTACT(audit);
  pinned.deallocate(second, a);
  check_drains(pinned);
}

TEST(trim_unmaps_idle_pages_between_live_blocks_but_none_that_work_will_touch) {
  require();
  constexpr std::size_t bytes = 128 * mib;
  const auto source = allocator::create("backing=expandable");
  const stream a, b;
  const auditor audit;
  void* before = source.allocate(bytes, a);
  void* idle = source.allocate(bytes, a);
  void* after = source.allocate(bytes, a);
  void* in_use = source.allocate(bytes, b);
  fill(before, bytes, 1, a);
  fill(after, bytes, 2, a);
  source.deallocate(idle, a);
  source.synchronize();

  late_writer old_work(in_use, bytes, b);
  source.deallocate(in_use, b);
  const auto reserved = source.stats().reserved_bytes;
  source.trim();
  CHECK_LE(source.stats().reserved_bytes, reserved - bytes / 2);
  // Had the pages of `in_use` gone, the late write would fault.
  check_next_owner_is_safe(source, bytes, old_work, a);

  audit.expect(before, bytes, 1, a);
  audit.expect(after, bytes, 2, a);
  CHECK_INTACT(audit);
  source.deallocate(before, a);
  source.deallocate(after, a);
  check_drains(source);
}
