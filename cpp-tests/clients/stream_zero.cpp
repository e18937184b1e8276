// Stream 0 means what it means to the caller. This file goes into one program twice, once with
// per-thread default streams, and is not optimised, so that the linker merges all that it can.
#include <thrust/memory.h>

#include <memory>
#include <millpond/cub.hpp>
#include <millpond/rmm.hpp>
#include <millpond/thrust.hpp>
#include <rmm/device_buffer.hpp>

#include "sim.hpp"

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define THIS_KIND "per-thread"
static const millpond_stream meant = MILLPOND_STREAM_PER_THREAD;
static const millpond_stream not_meant = MILLPOND_STREAM_LEGACY;
#else
#define THIS_KIND "legacy"
static const millpond_stream meant = MILLPOND_STREAM_LEGACY;
static const millpond_stream not_meant = MILLPOND_STREAM_PER_THREAD;
#endif

static const cudaStream_t zero = nullptr;

template <class Policy>
static void check_policy(const millpond::allocator& source, const Policy& policy) {
  decltype(thrust::get_temporary_buffer<char>(policy, 0).first) held;
  sim::check_follows(
      meant, source,
      [&] { return (held = thrust::get_temporary_buffer<char>(policy, sim::bytes).first).get(); },
      [&](void*) { thrust::return_temporary_buffer(policy, held, sim::bytes); });
}

template <class Resource>
static void check_through_an_rmm_buffer() {
  Resource resource(sim::make());
  std::unique_ptr<rmm::device_buffer> buffer;
  sim::check_follows(
      meant, resource.get_allocator(),
      [&] {
        buffer = std::make_unique<rmm::device_buffer>(sim::bytes, zero, resource);
        return buffer->data();
      },
      [&](void*) { buffer.reset(); });
}

TEST_EACH(stream_zero_of_a_thrust_policy_is_the_callers, THIS_KIND) {
  check::during(variant);
  millpond::thrust_allocator alloc(sim::make());
  check_policy(alloc.get_allocator(), thrust::cuda::par(alloc).on(zero));
  const auto source = sim::make();
  check_policy(source, millpond::par_nosync(zero, source));
}

TEST_EACH(stream_zero_of_a_resource_is_the_callers, THIS_KIND) {
  check::during(variant);
  check_through_an_rmm_buffer<millpond::rmm_resource>();
  check_through_an_rmm_buffer<millpond::cccl_resource>();
}

TEST_EACH(stream_zero_of_the_cub_class_is_the_callers, THIS_KIND) {
  check::during(variant);
  sim::use_for_defaults();
  millpond::CachingDeviceAllocator cache("driver=sim");
  void *first, *elsewhere, *again;
  CHECK_OK(millpond_sim_hold(meant));
  CHECK_EQ(cache.DeviceAllocate(&first, sim::bytes), cudaSuccess);
  CHECK_OK(millpond_sim_write(meant, first, sim::bytes, "pending work"));
  CHECK_EQ(cache.DeviceFree(first), cudaSuccess);
  CHECK_EQ(cache.DeviceAllocate(&elsewhere, sim::bytes, not_meant), cudaSuccess);
  CHECK_EQ(cache.DeviceAllocate(&again, sim::bytes, meant), cudaSuccess);
  CHECK_NE(elsewhere, first);
  CHECK_EQ(again, first);
  CHECK_OK(millpond_sim_run(meant));
  for (void* block : {elsewhere, again}) CHECK_EQ(cache.DeviceFree(block), cudaSuccess);
}
