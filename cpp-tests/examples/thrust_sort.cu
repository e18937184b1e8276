// Sorts ever larger batches of keys with Thrust, taking all its memory from Millpond.
//
// To record its allocations: MILLPOND_OPTIONS=trace=sort.csv ./thrust_sort
#include <thrust/device_vector.h>
#include <thrust/sort.h>

#include <algorithm>
#include <cstdio>
#include <millpond/thrust.hpp>
#include <random>
#include <vector>

namespace {

bool sorts_rightly(std::vector<unsigned> keys, cudaStream_t stream) {
  thrust::device_vector<unsigned, millpond::device_allocator<unsigned>> data = keys;

  // The sort's temporaries follow the stream, and the call returns without waiting for it.
  thrust::sort(millpond::par_nosync(stream), data.begin(), data.end());
  std::sort(keys.begin(), keys.end());

  if (cudaStreamSynchronize(stream) != cudaSuccess) return false;
  std::vector<unsigned> sorted(keys.size());
  thrust::copy(data.begin(), data.end(), sorted.begin());
  return sorted == keys;
}

}  // namespace

int main() {
  cudaStream_t stream;
  if (const cudaError_t error = cudaStreamCreate(&stream)) {
    std::printf("no usable GPU: %s\n", cudaGetErrorName(error));
    return 77;
  }
  std::mt19937 random;
  for (std::size_t count = 1'000; count < 2'000'000; count += count / 2) {
    std::vector<unsigned> keys(count);
    std::generate(keys.begin(), keys.end(), std::ref(random));
    if (!sorts_rightly(std::move(keys), stream)) {
      std::printf("%zu keys came back in the wrong order\n", count);
      return 1;
    }
  }
  const millpond::stats totals = millpond::allocator().stats();
  std::printf("%zu allocations, %zu of them from the driver; live peak %zu bytes\n",
              std::size_t(totals.allocations), std::size_t(totals.driver_allocations),
              std::size_t(totals.peak_requested_bytes));
  cudaStreamDestroy(stream);
}
