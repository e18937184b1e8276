// CUB: a class that takes the place of cub::CachingDeviceAllocator. It needs no CUB header.
#ifndef MILLPOND_CUB_HPP
#define MILLPOND_CUB_HPP

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <map>
#include <millpond/allocator.hpp>
#include <mutex>
#include <string>

namespace millpond {

/// Serves every device, from allocators of its own that it makes on first use. Construction makes
/// no CUDA call and destruction is safe at exit, so an instance can be a static.
class CachingDeviceAllocator {
 public:
  static constexpr unsigned INVALID_BIN = static_cast<unsigned>(-1);
  static constexpr std::size_t INVALID_SIZE = static_cast<std::size_t>(-1);
  static constexpr int INVALID_DEVICE_ORDINAL = -1;

  struct TotalBytes {
    std::size_t free = 0;  ///< Held, and in no live block.
    std::size_t live = 0;
  };
  using GpuCachedBytes = std::map<int, TotalBytes>;

  /// Reads like CUB's map, but asks for the totals when read, so that no call has to update it.
  class CachedBytesView {
   public:
    TotalBytes operator[](int device) const {
      millpond_allocator* source = owner_.find(device);
      if (source == nullptr) return {};
      const stats totals = allocator(source).stats();
      return {static_cast<std::size_t>(totals.reserved_bytes - totals.live_bytes),
              static_cast<std::size_t>(totals.live_bytes)};
    }
    TotalBytes at(int device) const { return (*this)[device]; }
    operator GpuCachedBytes() const {
      GpuCachedBytes all;
      for (int device = 0; device < max_devices; ++device) {
        if (owner_.find(device) != nullptr) all[device] = (*this)[device];
      }
      return all;
    }

   private:
    friend CachingDeviceAllocator;
    explicit CachedBytesView(const CachingDeviceAllocator& owner) : owner_(owner) {}

    const CachingDeviceAllocator& owner_;
  };

  const CachedBytesView cached_bytes{*this};

  /// Only the cap on idle bytes has an effect: Millpond has its own size classes.
  CachingDeviceAllocator(unsigned /*bin_growth*/, unsigned /*min_bin*/ = 1,
                         unsigned /*max_bin*/ = INVALID_BIN,
                         std::size_t max_cached_bytes = INVALID_SIZE, bool /*skip_cleanup*/ = false,
                         bool /*debug*/ = false)
      : max_cached_bytes_(max_cached_bytes) {}
  /// Has no cap on idle bytes, where CUB has 6 MiB, because a cap makes frees wait (promise 3).
  CachingDeviceAllocator(bool /*skip_cleanup*/ = false, bool /*debug*/ = false) {}
  /// Makes each device's allocator with these options, such as "limit=80%".
  explicit CachingDeviceAllocator(const char* options) : options_(options ? options : "") {}

  virtual ~CachingDeviceAllocator() {
    for (auto& slot : allocators_) {
      if (millpond_allocator* owned = slot.load()) millpond_destroy(owned);
    }
  }

  template <bool ZeroIsPerThread = MILLPOND_ZERO_IS_PER_THREAD>
  cudaError_t DeviceAllocate(int device, void** d_ptr, std::size_t bytes,
                             cudaStream_t active_stream = nullptr) {
    if (d_ptr == nullptr) return cudaErrorInvalidValue;
    *d_ptr = nullptr;
    if (const cudaError_t failure = prepare(device)) return failure;
    return code_for(millpond_allocate(find(device), bytes, 0, stream_view(active_stream), d_ptr));
  }
  template <bool ZeroIsPerThread = MILLPOND_ZERO_IS_PER_THREAD>
  cudaError_t DeviceAllocate(void** d_ptr, std::size_t bytes,
                             cudaStream_t active_stream = nullptr) {
    return DeviceAllocate<ZeroIsPerThread>(INVALID_DEVICE_ORDINAL, d_ptr, bytes, active_stream);
  }

  /// Frees after the work queued on the allocation's stream, which must still exist (promise 4).
  /// The block may belong to any device: `device` only says where to look first.
  cudaError_t DeviceFree(int device, void* d_ptr) {
    if (d_ptr == nullptr) return cudaSuccess;
    const auto free_from = [d_ptr](millpond_allocator* source) {
      return source ? millpond_free_on_origin(source, d_ptr) : MILLPOND_INVALID_POINTER;
    };
    millpond_status status = free_from(find(device));
    for (int other = 0; other < max_devices && status == MILLPOND_INVALID_POINTER; ++other) {
      if (other != device) status = free_from(find(other));
    }
    return code_for(status);
  }
  cudaError_t DeviceFree(void* d_ptr) {
    // The ordinal is only a hint, and after a fork or at exit there may be none to be had.
    int device = INVALID_DEVICE_ORDINAL;
    millpond_current_device(&device);
    return DeviceFree(device, d_ptr);
  }

  /// Caps each device's idle bytes. It is no limit on the live ones.
  cudaError_t SetMaxCachedBytes(std::size_t max_cached_bytes) {
    const std::lock_guard<std::mutex> hold(mutex_);
    max_cached_bytes_ = max_cached_bytes;
    return for_each([&](millpond_allocator* each) { return millpond_set_keep(each, keep()); });
  }

  /// Gives back to the driver all the memory that no live block shares a segment with.
  cudaError_t FreeAllCached() {
    return for_each([](millpond_allocator* each) { return millpond_trim(each, 0); });
  }

 private:
  static constexpr int max_devices = 128;

  static cudaError_t code_for(millpond_status status) {
    if (status == MILLPOND_OK) return cudaSuccess;
    if (status == MILLPOND_OUT_OF_MEMORY) return cudaErrorMemoryAllocation;
    // The runtime numbers its errors as the driver does.
    if (const int code = millpond_last_driver_error()) return static_cast<cudaError_t>(code);
    switch (status) {
      case MILLPOND_INVALID_ARGUMENT:
      case MILLPOND_INVALID_OPTION:
      case MILLPOND_INVALID_POINTER: return cudaErrorInvalidValue;
      case MILLPOND_FOREIGN_STREAM: return cudaErrorInvalidResourceHandle;
      case MILLPOND_CAPACITY_EXCEEDED: return cudaErrorMemoryAllocation;
      case MILLPOND_UNSUPPORTED: return cudaErrorNotSupported;
      case MILLPOND_NO_DRIVER: return cudaErrorInsufficientDriver;
      case MILLPOND_FORKED: return cudaErrorInitializationError;
      default: return cudaErrorUnknown;
    }
  }

  std::uint64_t keep() const {
    return max_cached_bytes_ == INVALID_SIZE ? MILLPOND_UNLIMITED : max_cached_bytes_;
  }

  millpond_allocator* find(int device) const {
    if (device < 0 || device >= max_devices) return nullptr;
    return allocators_[static_cast<std::size_t>(device)].load(std::memory_order_acquire);
  }

  /// Resolves the ordinal, and makes its allocator if it has none.
  cudaError_t prepare(int& device) {
    if (device == INVALID_DEVICE_ORDINAL) {
      if (const cudaError_t failure = code_for(millpond_current_device(&device))) return failure;
    }
    if (find(device) != nullptr) return cudaSuccess;
    if (device < 0 || device >= max_devices) return cudaErrorInvalidDevice;

    const std::lock_guard<std::mutex> hold(mutex_);
    if (find(device) != nullptr) return cudaSuccess;
    std::string options = "device=" + std::to_string(device);
    if (!options_.empty()) options += "," + options_;
    millpond_allocator* made = nullptr;
    millpond_status status = millpond_create(options.c_str(), &made);
    if (status == MILLPOND_INVALID_ARGUMENT) return cudaErrorInvalidDevice;
    if (status != MILLPOND_OK) return code_for(status);
    allocators_[static_cast<std::size_t>(device)].store(made, std::memory_order_release);
    if (max_cached_bytes_ != INVALID_SIZE) status = millpond_set_keep(made, keep());
    return code_for(status);
  }

  /// Visits every allocator, and gives the first failure.
  template <class Action>
  cudaError_t for_each(Action action) {
    cudaError_t first = cudaSuccess;
    for (int device = 0; device < max_devices; ++device) {
      millpond_allocator* each = find(device);
      const cudaError_t result = each ? code_for(action(each)) : cudaSuccess;
      if (first == cudaSuccess) first = result;
    }
    return first;
  }

  std::array<std::atomic<millpond_allocator*>, max_devices> allocators_{};
  std::string options_;
  std::mutex mutex_;  // Guards the making of allocators, and the cap.
  std::size_t max_cached_bytes_ = INVALID_SIZE;
};

}  // namespace millpond

#endif  // MILLPOND_CUB_HPP
