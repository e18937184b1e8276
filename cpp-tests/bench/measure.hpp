// How a figure is taken: pinned threads, a warm-up, and samples of a fixed length.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "contenders.hpp"

namespace bench {

using clock = std::chrono::steady_clock;

inline double nanoseconds_since(clock::time_point start) {
  return std::chrono::duration<double, std::nano>(clock::now() - start).count();
}

constexpr int samples_per_figure = 7;

/// One line of the results. A row gives one figure, or several that differ by `suffix`.
struct figure {
  const char* unit;
  std::vector<double> samples;
  std::string suffix = {};
};

/// Makes a new instance of the allocator that is being measured.
using factory = std::function<std::unique_ptr<contender>(const tuning&)>;

/// A workload, and the allocators that run it.
struct row {
  std::string name;
  std::vector<std::string> allocators;
  std::function<std::vector<figure>(const factory&)> run;
  /// A row that is not timed gives the same figures each time, and is run once.
  bool is_timed = true;
};

constexpr bool untimed = false;

std::vector<row> synthetic_rows();
std::vector<row> trace_rows(const std::string& path);

/// Does a little of one thread's work, and says how many units it finished.
using step = std::function<unsigned()>;

/// Repeats each step on a thread of its own, and samples the units that all finish in a second.
///
/// Samples have a length rather than a count, so slow allocators get fewer repeats. The warm-up
/// goes on until `warm_units` are done, or half a second has passed.
std::vector<double> sample_rates(const std::vector<step>& steps, std::uint64_t warm_units);

/// Binds the calling thread to the CPU with this rank, giving threads a core each while they last.
void pin_thread(std::size_t rank);

/// The same non-blocking stream for the same index, throughout the run. For the main thread only.
cudaStream_t numbered_stream(std::size_t index);

/// Queues a kernel that does nothing.
void launch_tiny_kernel(void* argument, cudaStream_t stream);

}  // namespace bench
