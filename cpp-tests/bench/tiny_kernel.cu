// The benchmark's only device code.
#include "measure.hpp"

static __global__ void tiny(void*) {}

void bench::launch_tiny_kernel(void* argument, cudaStream_t stream) {
  tiny<<<1, 32, 0, stream>>>(argument);
}
