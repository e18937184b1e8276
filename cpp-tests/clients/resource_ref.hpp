// A type-erased cuda::mr resource, with one spelling for every version of CCCL.
#pragma once

#include <millpond/cccl.hpp>

#include "sim.hpp"

namespace sim {

template <class... Properties>
class resource_ref {
 public:
  template <class Resource>
  explicit resource_ref(Resource& resource) : erased_(resource) {}

#if CCCL_VERSION >= 3001000
  void* allocate(millpond_stream on, std::size_t size, std::size_t alignment = 256) {
    return erased_.allocate(cuda::stream_ref(on), size, alignment);
  }
  void deallocate(millpond_stream on, void* block, std::size_t size, std::size_t alignment = 256) {
    erased_.deallocate(cuda::stream_ref(on), block, size, alignment);
  }
  void* allocate_sync(std::size_t size) { return erased_.allocate_sync(size, 256); }
  void deallocate_sync(void* block, std::size_t size) { erased_.deallocate_sync(block, size, 256); }

 private:
  cuda::mr::resource_ref<Properties...> erased_;
#else
  void* allocate(millpond_stream on, std::size_t size, std::size_t alignment = 256) {
    return erased_.allocate_async(size, alignment, cuda::stream_ref(on));
  }
  void deallocate(millpond_stream on, void* block, std::size_t size, std::size_t alignment = 256) {
    erased_.deallocate_async(block, size, alignment, cuda::stream_ref(on));
  }
  void* allocate_sync(std::size_t size) { return erased_.allocate(size, 256); }
  void deallocate_sync(void* block, std::size_t size) { erased_.deallocate(block, size, 256); }

 private:
  cuda::mr::async_resource_ref<Properties...> erased_;
#endif
};

using device_ref = resource_ref<cuda::mr::device_accessible>;
using pinned_ref = resource_ref<cuda::mr::device_accessible, cuda::mr::host_accessible>;

/// Checks a resource of device memory, with a stream and with none.
template <class Resource>
void check_device_resource() {
  static_assert(!cuda::has_property<Resource, cuda::mr::host_accessible>);
  Resource resource(make());
  device_ref erased(resource);
  const millpond_stream stream = new_stream();
  check_follows(
      stream, resource.get_allocator(), [&] { return erased.allocate(stream, bytes); },
      [&](void* block) { erased.deallocate(stream, block, bytes); });
  check_suits_any_stream(
      resource.get_allocator(), [&] { return erased.allocate_sync(bytes); },
      [&](void* block) { erased.deallocate_sync(block, bytes); });
}

/// Checks that a resource of pinned memory never gives the host a block that a copy still reads.
template <class Resource>
void check_pinned_resource() {
  Resource resource;
  CHECK(resource.get_allocator() == millpond::allocator::default_pinned());
  CHECK(resource != Resource(make("memory=pinned")));
  CHECK_THROWS(millpond::error, Resource(make()));
  pinned_ref erased(resource);
  const millpond_stream stream = new_stream();
  CHECK_OK(millpond_sim_hold(stream));
  for (int round = 0; round < 2; ++round) {
    void* block = erased.allocate(stream, bytes);
    CHECK_OK(millpond_sim_host_write(block, bytes, "the host"));
    CHECK_OK(millpond_sim_read(stream, block, bytes, "a copy"));
    erased.deallocate(stream, block, bytes);
  }
  CHECK_OK(millpond_sim_run(stream));
  check_no_hazard();
}

}  // namespace sim
