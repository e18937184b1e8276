// Cases that fill the card, and so cannot run beside any other.
#include "gpu.hpp"

using namespace gpu;
using millpond::allocator;

namespace {

/// Takes all but `bytes` of the card's free memory, for the rest of the process.
void leave_free(std::size_t bytes) {
  std::size_t available, total;
  CHECK_CUDA(cudaMemGetInfo(&available, &total));
  if (available <= bytes) check::skip("the card has too little free memory");
  void* ballast;
  CHECK_CUDA(cudaMalloc(&ballast, available - bytes));
}

}  // namespace

TEST_EACH(a_full_card_gives_an_error_that_explains_itself, BOTH_BACKINGS, "policy=async",
          "policy=direct") {
  require();
  const stream a;
  const auditor audit;
  const auto source = allocator::create("limit=3GiB," + variant);
  leave_free(gib + gib / 4);
  void* live = source.allocate(512 * mib, a);
  fill(live, 512 * mib, 1, a);

  const cudaError_t earlier_error = cudaSetDevice(9999);
  CHECK_EQ(earlier_error, cudaErrorInvalidDevice);
  const std::string message =
      CHECK_THROWS(millpond::out_of_memory, source.allocate(2 * gib, a)).what();
  CHECK_EQ(cudaGetLastError(), earlier_error);
  for (const char* part :
       {"requested 2147483648 bytes", "limit 3221225472 bytes", "free on the card",
        "512.00 MiB live", "cached", "waiting on streams", "held by graphs", "Try:"}) {
    CHECK_CONTAINS(message, part);
  }

  void* smaller = source.allocate(256 * mib, a);
  fill(smaller, 256 * mib, 2, a);
  audit.expect(live, 512 * mib, 1, a);
  CHECK_INTACT(audit);
  source.deallocate(live, a);
  source.deallocate(smaller, a);
  check_drains(source);
}

TEST_EACH(most_of_the_card_is_recovered_from_a_destroyed_stream, BOTH_BACKINGS) {
  require();
  const auto source = allocator::create(variant);
  const auditor audit;
  const stream b;
  stream a;
  std::size_t available, total;
  CHECK_CUDA(cudaMemGetInfo(&available, &total));
  const std::size_t bytes = available / 10 * 6 / mib * mib;
  void* block = source.allocate(bytes, a);
  // The driver may wait for the GPU before it says that it is out of memory, so this gate is brief.
  gate busy(a, 3s);
  fill(block, bytes, 1, a);
  source.deallocate(block, a);
  a.destroy();

  void* next = source.allocate(bytes, b);
  fill(next, bytes, 2, b);
  eventually([&] { return is_idle(b); }, 150ms);
  busy.release();
  CHECK_CUDA(cudaDeviceSynchronize());
  audit.expect(next, bytes, 2, b);
  CHECK_INTACT(audit);
  source.deallocate(next, b);
  check_drains(source);
}
