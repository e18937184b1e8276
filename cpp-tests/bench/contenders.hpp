// The allocators under test, behind one interface so that each pays for the same indirect call.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

namespace bench {

/// Throws if a CUDA call failed.
inline void must(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

class contender {
 public:
  virtual ~contender() = default;
  /// Throws when out of memory.
  virtual void* allocate(std::size_t bytes, cudaStream_t stream) = 0;
  virtual void free(void* block, std::size_t bytes, cudaStream_t stream) = 0;
};

/// What a contender is tuned for.
struct tuning {
  bool for_speed = true;  ///< Pools start large, instead of empty.
  std::size_t limit = 0;  ///< The most device memory that it may hold; 0 for no limit.
};

std::unique_ptr<contender> make_contender(const std::string& name, const tuning& tuned);

/// The size of each block in the pinned workload.
constexpr std::size_t pinned_block_bytes = 4096;

std::size_t free_on_card();

}  // namespace bench
