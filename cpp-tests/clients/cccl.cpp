// The cuda::mr resources on the simulator, through CCCL's own type erasure and with no RMM.
#include "resource_ref.hpp"

TEST(the_cccl_resource_follows_a_stream_or_suits_any) {
  sim::check_device_resource<millpond::cccl_resource>();
}

TEST(the_cccl_resource_binds_the_current_device) {
  sim::use_for_defaults();
  sim::check_binds_the_current_device<millpond::cccl_resource>();
}

TEST(the_pinned_cccl_resource_waits_for_copies) {
  sim::use_for_defaults();
  sim::check_pinned_resource<millpond::cccl_pinned_resource>();
}

TEST(the_cccl_resource_throws_bad_alloc_beyond_the_limit) {
  const millpond::cccl_resource resource(sim::make("limit=64MiB"));
  CHECK_CONTAINS(CHECK_THROWS(millpond::out_of_memory, resource.allocate_sync(65 << 20)).what(),
                 "limit");
}
