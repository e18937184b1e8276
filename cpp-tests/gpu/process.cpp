// Exit, fork, a faulted kernel and host callbacks, in a program that uses the CUDA runtime.
#include <unistd.h>

#include <atomic>
#include <millpond/buffer.hpp>
#include <millpond/cub.hpp>
#include <optional>
#include <thread>

#include "gpu.hpp"

using namespace gpu;
using millpond::allocator;

namespace {

// These are made before CUDA starts, and so are destroyed after the runtime has shut down.
std::optional<millpond::buffer> from_default, from_pinned, from_own;
millpond::CachingDeviceAllocator static_cache;
thread_local std::optional<millpond::buffer> of_this_thread;

}  // namespace

TEST_EACH(static_and_thread_local_objects_free_quietly_at_exit, BOTH_BACKINGS) {
  const auto [exit_code, output] = check::in_child([&] {
    of_this_thread.reset();
    require();
    from_default.emplace(mib, cudaStreamLegacy);
    from_pinned.emplace(mib, cudaStreamLegacy, allocator::default_pinned());
    from_own.emplace(mib, cudaStreamLegacy, allocator::create(variant));
    of_this_thread.emplace(mib, cudaStreamPerThread);
    std::thread([] { of_this_thread.emplace(mib, cudaStreamPerThread); }).join();
    void* block;
    CHECK_CUDA(static_cache.DeviceAllocate(&block, mib));
    CHECK_CUDA(static_cache.DeviceFree(block));
    fill(from_own->data(), mib, 1, cudaStreamLegacy, 2ms);
  });
  CHECK_EQ(output, "");
  CHECK_EQ(exit_code, 0);
}

TEST(a_forked_child_can_free_is_refused_memory_and_harms_nothing) {
  require();
  auto source = allocator::create();
  const stream a, b;
  const auditor audit;
  void* inherited = source.allocate(mib, a);
  fill(inherited, mib, 1, a);
  std::atomic<bool> done{false};
  std::thread busy([&] {
    for (std::size_t round = 0; !done; ++round) {
      source.deallocate(source.allocate(256 << round % 16, b), b);
      if (round % 64 == 0) source.trim();
    }
  });
  for (int round = 0; round < 10; ++round) {
    const auto [exit_code, output] = check::in_child([&] {
      source.deallocate(inherited, a);
      const auto refusal = CHECK_THROWS(millpond::error, source.allocate(mib, a));
      CHECK_EQ(refusal.status(), MILLPOND_FORKED);
      CHECK_CONTAINS(refusal.what(), "fork");
      source = nullptr;
      _exit(0);  // The runtime's own exit handlers are not safe in a child.
    });
    CHECK_EQ(output, "");
    CHECK_EQ(exit_code, 0);
  }
  done = true;
  busy.join();
  audit.expect(inherited, mib, 1, a);
  CHECK_INTACT(audit);
  source.deallocate(inherited, a);
  check_drains(source);
}

TEST_EACH(after_a_kernel_has_faulted_calls_report_it, BOTH_BACKINGS) {
  require();
  auto source = allocator::create(variant);
  const stream a;
  void* block = source.allocate(64 * mib, a);
  trip_assert(a);
  CHECK_EQ(cudaDeviceSynchronize(), cudaErrorAssert);

  // A call that needs nothing from the GPU may succeed. One that fails must name the fault.
  const auto reports_fault = [](millpond_status status) {
    if (status == MILLPOND_OK) return false;
    CHECK_CONTAINS(millpond_last_error(), "710");
    CHECK_EQ(status, MILLPOND_DRIVER_ERROR);
    CHECK_EQ(millpond_last_driver_error(), int(cudaErrorAssert));
    return true;
  };
  check::during("free");
  const bool still_live = reports_fault(millpond_free(source.get(), block, a));
  check::during("statistics");
  millpond_stats totals;
  if (!reports_fault(millpond_get_stats(source.get(), &totals, sizeof totals))) {
    CHECK_EQ(totals.live_blocks, still_live ? 1u : 0u);
  }
  check::during("a miss");
  const bool miss_failed = reports_fault(millpond_allocate(source.get(), gib, 0, a, &block));
  CHECK(miss_failed || variant == "backing=expandable");  // Mapping needs no working context.
  check::during("synchronize");
  CHECK(reports_fault(millpond_synchronize(source.get())));
  check::during("trim and destroy");
  reports_fault(millpond_trim(source.get(), 0));
  source = nullptr;
}

TEST_EACH(a_host_callback_can_free, BOTH_BACKINGS, "memory=pinned", "policy=async",
          "policy=direct") {
  require();
  const auto source = allocator::create(variant);
  const stream a;
  struct errand {
    millpond_allocator* source;
    void* block;
  } to_free{source.get(), source.allocate(mib, a)};
  gate busy(a);
  fill(to_free.block, mib, 1, a);
  const auto callback = [](void* user) {
    const auto& [owner, block] = *static_cast<errand*>(user);
    CHECK_OK(millpond_free_finished(owner, block));
  };
  CHECK_CUDA(cudaLaunchHostFunc(a, callback, &to_free));
  CHECK_EQ(source.stats().live_blocks, 1u);
  busy.open();
  CHECK_CUDA(cudaStreamSynchronize(a));
  CHECK_EQ(source.stats().live_blocks, 0u);
  check_drains(source);
}
