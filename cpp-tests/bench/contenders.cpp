// Millpond, its peers and the floor, each tuned as a user who cares would tune it.
#include "contenders.hpp"

#include <millpond.h>

#include <cstdint>
#include <cub/util_allocator.cuh>
#include <deque>
#include <map>
#include <mutex>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <vector>

namespace bench {
namespace {

constexpr std::size_t mib = std::size_t(1) << 20;

/// Does nothing: what the workload costs by itself. Its one block is pinned, for the copies.
class floor_allocator final : public contender {
 public:
  floor_allocator() { must(cudaMallocHost(&block_, pinned_block_bytes)); }
  ~floor_allocator() override { cudaFreeHost(block_); }
  void* allocate(std::size_t, cudaStream_t) override { return block_; }
  void free(void*, std::size_t, cudaStream_t) override {}

 private:
  void* block_ = nullptr;
};

class millpond_contender final : public contender {
 public:
  millpond_contender(std::string options, std::size_t limit) {
    if (limit != 0) options += (options.empty() ? "limit=" : ",limit=") + std::to_string(limit);
    succeed(millpond_create(options.empty() ? nullptr : options.c_str(), &allocator_));
  }
  ~millpond_contender() override { (void)millpond_destroy(allocator_); }
  void* allocate(std::size_t bytes, cudaStream_t stream) override {
    void* block;
    succeed(millpond_allocate(allocator_, bytes, 0, stream, &block));
    return block;
  }
  void free(void* block, std::size_t, cudaStream_t stream) override {
    succeed(millpond_free(allocator_, block, stream));
  }

 private:
  static void succeed(millpond_status status) {
    if (status != MILLPOND_OK) throw std::runtime_error(millpond_last_error());
  }

  millpond_allocator* allocator_ = nullptr;
};

class plain_malloc final : public contender {
 public:
  void* allocate(std::size_t bytes, cudaStream_t) override {
    void* block;
    must(cudaMalloc(&block, bytes));
    return block;
  }
  void free(void* block, std::size_t, cudaStream_t) override { must(cudaFree(block)); }
};

/// The driver's pool, told to keep everything. A limit is set by filling the rest of the card.
class driver_pool final : public contender {
 public:
  explicit driver_pool(std::size_t limit) {
    std::uint64_t everything = UINT64_MAX;
    must(cudaDeviceGetDefaultMemPool(&pool_, 0));
    must(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &everything));
    const std::size_t available = limit == 0 ? 0 : free_on_card();
    if (available > limit) must(cudaMalloc(&ballast_, (available - limit) / (2 * mib) * (2 * mib)));
  }
  ~driver_pool() override {
    cudaDeviceSynchronize();
    cudaMemPoolTrimTo(pool_, 0);
    cudaFree(ballast_);
  }
  void* allocate(std::size_t bytes, cudaStream_t stream) override {
    void* block;
    must(cudaMallocAsync(&block, bytes, stream));
    return block;
  }
  void free(void* block, std::size_t, cudaStream_t stream) override {
    must(cudaFreeAsync(block, stream));
  }

 private:
  cudaMemPool_t pool_ = nullptr;
  void* ballast_ = nullptr;
};

class cub_cache final : public contender {
 public:
  void* allocate(std::size_t bytes, cudaStream_t stream) override {
    void* block;
    must(cache_.DeviceAllocate(&block, bytes, stream));
    return block;
  }
  void free(void* block, std::size_t, cudaStream_t) override { must(cache_.DeviceFree(block)); }

 private:
  cub::CachingDeviceAllocator cache_{2u, 8u};  // Doubling bins from 256 bytes, and no cap.
};

template <class Resource>
class rmm_contender final : public contender {
 public:
  explicit rmm_contender(Resource resource) : resource_(std::move(resource)) {}
  void* allocate(std::size_t bytes, cudaStream_t stream) override {
    return resource_.allocate(cuda::stream_ref{stream}, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }
  void free(void* block, std::size_t bytes, cudaStream_t stream) override {
    resource_.deallocate(cuda::stream_ref{stream}, block, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

 private:
  Resource resource_;
};

template <class Resource>
std::unique_ptr<contender> over(Resource resource) {
  return std::make_unique<rmm_contender<Resource>>(std::move(resource));
}

rmm::mr::pool_memory_resource rmm_pool(const tuning& tuned) {
  const rmm::mr::cuda_memory_resource card;
  if (const std::size_t limit = tuned.limit / 256 * 256) {
    return rmm::mr::pool_memory_resource(card, limit, limit);
  }
  const std::size_t large = std::min(32768 * mib, free_on_card() / 2 / mib * mib);
  return rmm::mr::pool_memory_resource(card, tuned.for_speed ? large : 0);
}

/// The usual pinned cache: doubling bins under one lock, and an event recorded on each free.
class event_cache final : public contender {
 public:
  ~event_cache() override {
    for (auto& [bytes, bin] : bins_) {
      for (const auto& [block, freed] : bin) {
        cudaFreeHost(block);
        cudaEventDestroy(freed);
      }
    }
    for (cudaEvent_t spare : spare_events_) cudaEventDestroy(spare);
  }
  void* allocate(std::size_t bytes, cudaStream_t) override {
    {
      const std::lock_guard hold(lock_);
      auto& bin = bins_[rounded(bytes)];
      if (!bin.empty() && cudaEventQuery(bin.front().second) == cudaSuccess) {
        const auto [block, freed] = bin.front();
        bin.pop_front();
        spare_events_.push_back(freed);
        return block;
      }
    }
    void* block;
    must(cudaMallocHost(&block, rounded(bytes)));
    return block;
  }
  void free(void* block, std::size_t bytes, cudaStream_t stream) override {
    cudaEvent_t freed = take_event();
    must(cudaEventRecord(freed, stream));
    const std::lock_guard hold(lock_);
    bins_[rounded(bytes)].emplace_back(block, freed);
  }

 private:
  static std::size_t rounded(std::size_t bytes) {
    std::size_t size = 256;
    while (size < bytes) size *= 2;
    return size;
  }

  cudaEvent_t take_event() {
    const std::lock_guard hold(lock_);
    cudaEvent_t event;
    if (spare_events_.empty()) {
      must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    } else {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
    return event;
  }

  std::mutex lock_;
  std::map<std::size_t, std::deque<std::pair<void*, cudaEvent_t>>> bins_;
  std::vector<cudaEvent_t> spare_events_;
};

}  // namespace

std::size_t free_on_card() {
  std::size_t available, total;
  must(cudaMemGetInfo(&available, &total));
  return available;
}

std::unique_ptr<contender> make_contender(const std::string& name, const tuning& tuned) {
  using namespace rmm::mr;
  const auto millpond = [&](const char* options) {
    return std::make_unique<millpond_contender>(options, tuned.limit);
  };
  if (name == "floor") return std::make_unique<floor_allocator>();
  if (name == "millpond") return millpond("");
  if (name == "millpond-expandable") return millpond("backing=expandable");
  if (name == "millpond-pinned") return millpond("memory=pinned");
  if (name == "cudaMalloc") return std::make_unique<plain_malloc>();
  if (name == "cudaMallocAsync") return std::make_unique<driver_pool>(tuned.limit);
  if (name == "cub") return std::make_unique<cub_cache>();
  if (name == "rmm-pool") return over(rmm_pool(tuned));
  if (name == "rmm-arena") return over(arena_memory_resource(cuda_memory_resource{}));
  if (name == "rmm-binning") return over(binning_memory_resource(rmm_pool(tuned), 10, 22));
  if (name == "rmm-pinned")
    return over(pool_memory_resource(pinned_host_memory_resource{}, 64 * mib));
  if (name == "event-cache") return std::make_unique<event_cache>();
  throw std::invalid_argument("no allocator is called " + name);
}

}  // namespace bench
