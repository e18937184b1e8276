// Graph capture on a real GPU, always from a cold cache and in all three capture modes.
#include <thread>
#include <vector>

#include "gpu.hpp"

using namespace gpu;
using millpond::allocator;

namespace {

constexpr std::size_t bytes = 3 * mib;

struct fixture {
  allocator source;
  cudaStreamCaptureMode mode;
  stream a{}, b{};
  auditor audit{};

  /// Queues work that needs a block to itself for a while.
  void* use_temporary(std::uint32_t value, cudaStream_t on) const {
    void* block = source.allocate(bytes, on);
    fill(block, bytes, value, on);
    audit.expect(block, bytes, value, on, 1ms);
    source.deallocate(block, on);
    return block;
  }

  /// Checks that what is allocated and filled now is still intact after `disturb`.
  void check_new_blocks_survive(const std::function<void()>& disturb) const {
    std::vector<std::pair<void*, cudaStream_t>> blocks;
    for (int i = 0; i < 16; ++i) {
      const cudaStream_t on = i % 2 == 0 ? a.get() : b.get();
      blocks.emplace_back(source.allocate(bytes, on), on);
      fill(blocks.back().first, bytes, 0x600d, on);
    }
    CHECK_CUDA(cudaDeviceSynchronize());
    disturb();
    CHECK_CUDA(cudaDeviceSynchronize());
    for (const auto& [block, on] : blocks) {
      audit.expect(block, bytes, 0x600d, on);
      source.deallocate(block, on);
    }
    CHECK_INTACT(audit);
  }
};

/// The graphs that `body` made are gone when it returns, so all the memory must come back.
void in_each_mode(const std::string& options, const std::function<void(fixture&)>& body) {
  require();
  in_each_capture_mode([&](cudaStreamCaptureMode mode) {
    fixture made{allocator::create(options), mode};
    body(made);
    CHECK_INTACT(made.audit);
    check_drains(made.source);
  });
}

}  // namespace

TEST_EACH(a_graph_keeps_its_temporaries_until_its_executable_is_gone, BOTH_BACKINGS, "policy=async",
          "policy=direct") {
  in_each_mode(variant, [](fixture& f) {
    graph work(f.a, f.mode, [&] { f.use_temporary(1, f.a); });
    CHECK_LE(bytes, f.source.stats().graph_bytes);
    f.check_new_blocks_survive([&] { work.launch(f.a); });
    work.keep_only_executable();
    f.source.trim();
    f.check_new_blocks_survive([&] { work.launch(f.b); });
  });
}

TEST_EACH(a_capture_reuses_the_temporaries_that_it_has_freed, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    graph work(f.a, f.mode, [&] {
      void* first = f.use_temporary(1, f.a);
      CHECK_EQ(f.use_temporary(2, f.a), first);
    });
    work.launch(f.a);
  });
}

TEST_EACH(the_first_call_of_a_process_may_come_during_a_capture, "global", "thread-local",
          "relaxed") {
  require();
  const stream a;
  const auditor audit;
  const auto mode = variant == "global"    ? cudaStreamCaptureModeGlobal
                    : variant == "relaxed" ? cudaStreamCaptureModeRelaxed
                                           : cudaStreamCaptureModeThreadLocal;
  graph work(a, mode, [&] {
    void* block;
    CHECK_OK(millpond_malloc_async(&block, bytes, a));
    fill(block, bytes, 1, a);
    audit.expect(block, bytes, 1, a);
    CHECK_OK(millpond_free_async(block, a));
  });
  work.launch(a);
  CHECK_INTACT(audit);
  // Promise 7: the thread's own capture mode is as it was.
  auto threads_mode = cudaStreamCaptureModeGlobal;
  CHECK_CUDA(cudaThreadExchangeStreamCaptureMode(&threads_mode));
  CHECK_EQ(threads_mode, cudaStreamCaptureModeGlobal);
}

TEST_EACH(parallel_branches_of_a_graph_share_no_memory, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    graph work(f.a, f.mode, [&] {
      order(f.a, f.b);
      void* left = f.use_temporary(1, f.a);
      void* right = f.use_temporary(2, f.b);
      CHECK(!overlap(left, right, bytes));
      order(f.b, f.a);
    });
    f.check_new_blocks_survive([&] { work.launch(f.a); });
  });
}

TEST_EACH(a_failed_capture_gives_its_memory_back, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    CHECK_CUDA(cudaStreamBeginCapture(f.a, f.mode));
    f.use_temporary(1, f.a);
    void* block = f.source.allocate(bytes, f.a);
    CHECK_NE(cudaStreamSynchronize(f.a), cudaSuccess);
    CHECK_OK(millpond_free(f.source.get(), block, f.a));
    cudaGraph_t none = nullptr;
    CHECK_EQ(cudaStreamEndCapture(f.a, &none), cudaErrorStreamCaptureInvalidated);
    cudaGetLastError();
    f.use_temporary(2, f.a);
  });
}

TEST_EACH(a_graph_keeps_an_older_block_that_it_reads_and_frees, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    void* older = f.source.allocate(bytes, f.a);
    gate busy(f.a);
    fill(older, bytes, 5, f.a);
    graph work(f.a, f.mode, [&] {
      f.audit.expect(older, bytes, 5, f.a);
      f.source.deallocate(older, f.a);
      CHECK(!overlap(f.use_temporary(6, f.a), older, bytes));
    });
    busy.open();
    f.check_new_blocks_survive([&] { work.launch(f.a); });
    f.check_new_blocks_survive([&] { work.launch(f.a); });
  });
}

TEST_EACH(an_older_blocks_pending_work_is_covered_after_the_graph_is_gone, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    void* older = f.source.allocate(bytes, f.a);
    late_writer old_work(older, bytes, f.a);
    graph(f.a, f.mode, [&] {
      f.audit.expect(older, bytes, 0, f.a);
      f.source.deallocate(older, f.a);
    }).destroy();
    // Enough blocks, over enough time, that the older one would be among them if it could be.
    std::vector<void*> blocks;
    eventually([&] {
      blocks.push_back(f.source.allocate(bytes, f.b));
      return overlap(blocks.back(), older, bytes) || blocks.size() == 100;
    });
    CHECK_EQ(old_work.harm_to(blocks.back(), bytes, f.b), "");
    for (void* block : blocks) f.source.deallocate(block, f.b);
  });
}

TEST_EACH(a_capture_gets_no_memory_with_work_pending, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    gate busy(f.a);
    void* pending = f.use_temporary(1, f.a);
    graph work(f.a, f.mode, [&] { CHECK(!overlap(f.use_temporary(2, f.a), pending, bytes)); });
    busy.open();
    work.launch(f.b);
  });
}

TEST_EACH(an_output_outlives_its_graph, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    void* output = nullptr;
    graph work(f.a, f.mode, [&] { fill(output = f.source.allocate(bytes, f.a), bytes, 9, f.a); });
    work.launch(f.a);
    work.destroy();
    f.check_new_blocks_survive([&] { f.source.trim(); });
    f.audit.expect(output, bytes, 9, f.a);
    f.source.deallocate(output, f.a);
  });
}

TEST_EACH(a_graph_outlives_its_freed_output, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    void* output = nullptr;
    graph work(f.a, f.mode, [&] { fill(output = f.source.allocate(bytes, f.a), bytes, 9, f.a); });
    f.source.deallocate(output, f.a);
    f.check_new_blocks_survive([&] { work.launch(f.a); });
  });
}

TEST_EACH(a_graph_outlives_its_allocator, BOTH_BACKINGS) {
  in_each_mode(variant, [&](fixture& f) {
    graph work(f.a, f.mode, [&] { f.use_temporary(1, f.a); });
    f.source = nullptr;
    f.source = allocator::create(variant);
    f.check_new_blocks_survive([&] { work.launch(f.a); });
  });
}

// The allocator is never told of these captures: nothing is allocated in them.
TEST_EACH(misses_polls_and_legacy_frees_leave_a_capture_elsewhere_intact, BOTH_BACKINGS) {
  in_each_mode(variant, [](fixture& f) {
    const auto pinned = allocator::create("memory=pinned");
    for (const unsigned flags : {cudaStreamDefault, cudaStreamNonBlocking}) {
      void* target = f.source.allocate(bytes, f.a);
      const stream capturing(flags);
      const auto disturb = [&](void* on_legacy, std::size_t large) {
        CHECK_OK(millpond_free(f.source.get(), on_legacy, cudaStreamLegacy));
        const auto before = f.source.stats().driver_allocations;
        for (const cudaStream_t on : {f.a.get(), f.b.get()}) {
          f.source.deallocate(f.source.allocate(large, on), on);
          pinned.deallocate(pinned.allocate(mib, on), on);
        }
        CHECK_NE(f.source.stats().driver_allocations, before);
      };
      void* first = f.source.allocate(bytes, cudaStreamLegacy);
      void* second = f.source.allocate(bytes, cudaStreamLegacy);
      fill(target, bytes, 0, f.a);
      CHECK_CUDA(cudaDeviceSynchronize());
      graph work(capturing, f.mode, [&] {
        fill(target, bytes, 7, capturing);
        std::thread(disturb, first, 128 * mib).join();
        disturb(second, 512 * mib);
      });
      work.launch(capturing);
      f.audit.expect(target, bytes, 7, capturing);
      CHECK_INTACT(f.audit);
      f.source.deallocate(target, f.a);
      check_drains(f.source);
    }
  });
}
