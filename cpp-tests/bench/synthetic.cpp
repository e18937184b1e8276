// The workloads that need no trace. docs/performance.md defines each in words.
#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <utility>

#include "measure.hpp"

namespace bench {
namespace {

constexpr std::array<std::size_t, 4> hit_sizes = {1'000, 40'000, 300'000, 2'000'000};
constexpr std::size_t largest_churn_block = 4 << 20;
constexpr std::size_t largest_small_block = 4 << 10;

/// A linear congruential generator: a few cycles a draw, and the same draws for every allocator.
class dice {
 public:
  explicit dice(std::uint64_t seed) : state_(seed) {}
  std::size_t below(std::size_t bound) {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return ((state_ >> 32) * bound) >> 32;
  }

 private:
  std::uint64_t state_;
};

/// The time of one unit as each of `threads` sees it, from the rate of all together.
std::vector<figure> time_per_unit(std::vector<double> rates, std::size_t threads) {
  for (double& rate : rates) rate = 1e9 * double(threads) / rate;
  return {{"ns", rates}};
}

unsigned hit_round(contender& allocator, cudaStream_t stream) {
  std::array<void*, hit_sizes.size()> blocks;
  for (std::size_t i = 0; i < blocks.size(); ++i)
    blocks[i] = allocator.allocate(hit_sizes[i], stream);
  for (std::size_t i = 0; i < blocks.size(); ++i) allocator.free(blocks[i], hit_sizes[i], stream);
  return blocks.size();
}

auto hit(std::size_t threads, cudaStream_t (*stream_of)(std::size_t)) {
  return [=](const factory& make) {
    const auto allocator = make({});
    std::vector<step> steps;
    for (std::size_t thread = 0; thread < threads; ++thread) {
      steps.push_back([&own = *allocator, on = stream_of(thread)] { return hit_round(own, on); });
    }
    return time_per_unit(sample_rates(steps, 0), threads);
  };
}

/// A fixed number of live blocks on one stream, of sizes drawn evenly from 1 to `largest`.
class population {
 public:
  population(contender& allocator, std::size_t count, std::size_t largest)
      : allocator_(allocator), largest_(largest), blocks_(count) {}
  population(const population&) = delete;
  ~population() {
    // Address order spares the allocators that keep sorted lists a long, unmeasured wait.
    std::sort(blocks_.begin(), blocks_.end());
    for (auto& each : blocks_) release(each);
  }

  void fill() {
    for (auto& each : blocks_) renew(each);
  }

  unsigned replace_one() {
    renew(blocks_[dice_.below(blocks_.size())]);
    return 1;
  }

 private:
  using block = std::pair<void*, std::size_t>;

  void release(block& old) {
    if (old.first != nullptr)
      allocator_.free(std::exchange(old.first, nullptr), old.second, stream_);
  }

  void renew(block& slot) {
    release(slot);
    slot.second = 1 + dice_.below(largest_);
    slot.first = allocator_.allocate(slot.second, stream_);
  }

  contender& allocator_;
  std::size_t largest_;
  std::vector<block> blocks_;
  cudaStream_t stream_ = numbered_stream(0);
  dice dice_{1};
};

auto churn(std::size_t count, std::size_t largest) {
  return [=](const factory& make) {
    const auto allocator = make({});
    population live(*allocator, count, largest);
    live.fill();
    return time_per_unit(sample_rates({[&] { return live.replace_one(); }}, 4 * count), 1);
  };
}

std::vector<figure> pipeline(const factory& make) {
  // From 1 KiB to 2 MiB, with as many sizes in each doubling.
  std::vector<std::size_t> sizes(1024);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    sizes[i] = std::size_t(1024 * std::exp2(11.0 * double(i) / double(sizes.size() - 1)));
  }
  const auto allocator = make({});
  std::vector<step> steps;
  for (std::size_t thread = 0; thread < 8; ++thread) {
    steps.push_back([&, draws = dice(thread), stream = numbered_stream(2 * thread),
                     other = numbered_stream(2 * thread + 1)]() mutable {
      std::swap(stream, other);
      std::array<std::pair<void*, std::size_t>, 32> buffers;
      for (auto& [block, bytes] : buffers) {
        bytes = sizes[draws.below(sizes.size())];
        block = allocator->allocate(bytes, stream);
      }
      for (int kernel = 0; kernel < 8; ++kernel) launch_tiny_kernel(buffers[kernel].first, stream);
      for (const auto& [block, bytes] : buffers) allocator->free(block, bytes, stream);
      return 1u;
    });
  }
  // The long warm-up fills the launch queues, so that the samples count events that really ran.
  return {{"events/s", sample_rates(steps, 20'000)}};
}

std::vector<figure> hand_over(const factory& make) {
  const auto allocator = make({});
  // Blocks cross in rounds, so that the queue's own cost stays small beside the allocator's.
  struct alignas(128) parcel {
    std::array<void*, hit_sizes.size()> blocks;
    std::atomic<bool> full{false};
  };
  std::vector<parcel> ring(16);
  const cudaStream_t a = numbered_stream(0), b = numbered_stream(1);
  const auto unpack = [&](parcel& next) {
    if (!next.full.load(std::memory_order_acquire)) return false;
    for (std::size_t i = 0; i < hit_sizes.size(); ++i)
      allocator->free(next.blocks[i], hit_sizes[i], b);
    next.full.store(false, std::memory_order_release);
    return true;
  };
  const step produce = [&, at = std::size_t(0)]() mutable {
    parcel& next = ring[at % ring.size()];
    if (next.full.load(std::memory_order_acquire)) return 0u;
    for (std::size_t i = 0; i < hit_sizes.size(); ++i)
      next.blocks[i] = allocator->allocate(hit_sizes[i], a);
    next.full.store(true, std::memory_order_release);
    ++at;
    return 0u;
  };
  const step consume = [&, at = std::size_t(0)]() mutable {
    if (!unpack(ring[at % ring.size()])) return 0u;
    ++at;
    return unsigned(hit_sizes.size());
  };
  const auto rates = sample_rates({produce, consume}, 10'000);
  for (auto& left : ring) unpack(left);
  return time_per_unit(rates, 1);
}

auto pinned_copy(std::size_t threads) {
  return [=](const factory& make) {
    const auto allocator = make({});
    void* targets;
    must(cudaMalloc(&targets, threads * pinned_block_bytes));
    const std::unique_ptr<void, cudaError_t (*)(void*)> owner(targets, cudaFree);
    std::vector<step> steps;
    for (std::size_t thread = 0; thread < threads; ++thread) {
      steps.push_back([&, target = static_cast<char*>(targets) + thread * pinned_block_bytes,
                       stream = numbered_stream(thread)] {
        void* block = allocator->allocate(pinned_block_bytes, stream);
        must(cudaMemcpyAsync(target, block, pinned_block_bytes, cudaMemcpyHostToDevice, stream));
        allocator->free(block, pinned_block_bytes, stream);
        return 1u;
      });
    }
    return time_per_unit(sample_rates(steps, 20'000), threads);
  };
}

/// Times each call that passes through it. The figures include one reading of the clock.
class stopwatch final : public contender {
 public:
  explicit stopwatch(std::unique_ptr<contender> timed) : timed_(std::move(timed)) {}
  void* allocate(std::size_t bytes, cudaStream_t stream) override {
    const auto start = clock::now();
    void* block = timed_->allocate(bytes, stream);
    times_.push_back(nanoseconds_since(start));
    return block;
  }
  void free(void* block, std::size_t bytes, cudaStream_t stream) override {
    const auto start = clock::now();
    timed_->free(block, bytes, stream);
    times_.push_back(nanoseconds_since(start));
  }

  std::vector<figure> percentiles(const step& work) {
    const std::array<double, 3> shares = {0.5, 0.99, 0.999};
    std::vector<figure> figures = {{"ns", {}, "/p50"}, {"ns", {}, "/p99"}, {"ns", {}, "/p99.9"}};
    for (int sample = -1; sample < samples_per_figure; ++sample) {  // The first is the warm-up.
      times_.clear();
      while (times_.size() < 20'000) work();
      if (sample < 0) continue;
      std::sort(times_.begin(), times_.end());
      for (std::size_t i = 0; i < shares.size(); ++i) {
        figures[i].samples.push_back(times_[std::size_t(shares[i] * double(times_.size()))]);
      }
    }
    return figures;
  }

 private:
  std::unique_ptr<contender> timed_;
  std::vector<double> times_;
};

std::vector<figure> hit_latency(const factory& make) {
  stopwatch timed(make({}));
  return timed.percentiles([&, stream = numbered_stream(0)] { return hit_round(timed, stream); });
}

std::vector<figure> churn_latency(const factory& make) {
  stopwatch timed(make({}));
  population live(timed, 100, largest_churn_block);
  live.fill();
  return timed.percentiles([&] { return live.replace_one(); });
}

std::vector<figure> cold_start(const factory& make) {
  const cudaStream_t stream = numbered_stream(0);
  figure times{"us", {}};
  while (times.samples.size() < samples_per_figure) {
    const auto start = clock::now();
    const auto allocator = make({});
    void* block = allocator->allocate(1 << 20, stream);
    times.samples.push_back(nanoseconds_since(start) / 1e3);
    allocator->free(block, 1 << 20, stream);
  }
  return {times};
}

std::vector<figure> host_bytes(const factory& make) {
  const auto in_use = [] {
    const auto heap = mallinfo2();
    return double(heap.uordblks + heap.hblkhd);
  };
  constexpr std::size_t count = 100'000;
  const auto allocator = make({});
  population live(*allocator, count, largest_small_block);
  const double before = in_use();
  live.fill();
  return {{"bytes", {(in_use() - before) / count}}};
}

}  // namespace

std::vector<row> synthetic_rows() {
  using names = std::vector<std::string>;
  const auto with_peers = [](names first) {
    first.insert(first.end(), {"cudaMallocAsync", "cub", "rmm-pool", "rmm-arena", "rmm-binning"});
    return first;
  };
  const names all = with_peers({"floor", "millpond", "cudaMalloc"});
  const names both_backings =
      with_peers({"floor", "millpond", "millpond-expandable", "cudaMalloc"});
  // cudaMalloc has no warm call, and would take minutes over these counts.
  const names caches = with_peers({"floor", "millpond"});
  const names pinned = {"floor", "millpond-pinned", "rmm-pinned", "event-cache"};
  return {
      {"cold-start", with_peers({"millpond", "millpond-expandable", "cudaMalloc"}), cold_start},
      {"hit-1", both_backings, hit(1, numbered_stream)},
      {"hit-8", all, hit(8, numbered_stream)},
      {"hit-16", all, hit(16, numbered_stream)},
      {"hit-per-thread-16", all, hit(16, [](std::size_t) { return cudaStreamPerThread; })},
      {"hit-one-stream-8", all, hit(8, [](std::size_t) { return numbered_stream(0); })},
      {"churn-100", all, churn(100, largest_churn_block)},
      {"churn-1000", all, churn(1'000, largest_churn_block)},
      {"churn-10000", all, churn(10'000, largest_churn_block)},
      {"churn-small-100000", {"floor", "millpond"}, churn(100'000, largest_small_block)},
      {"churn-small-1000000", {"floor", "millpond"}, churn(1'000'000, largest_small_block)},
      {"pipeline", all, pipeline},
      {"hand-over", all, hand_over},
      {"pinned-1", pinned, pinned_copy(1)},
      {"pinned-8", pinned, pinned_copy(8)},
      {"latency/hit", caches, hit_latency},
      {"latency/churn", caches, churn_latency},
      {"host-bytes", with_peers({"millpond"}), host_bytes, untimed},
  };
}

}  // namespace bench
