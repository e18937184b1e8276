// Under policy=direct, compute-sanitizer sees an overrun. It runs this same program to find one.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "gpu.hpp"

using namespace gpu;

namespace {

constexpr const char* overrun_variable = "MILLPOND_TEST_OVERRUN_BYTES";

check::outcome sanitize(const char* overrun_bytes) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  const auto result = check::in_child([&] {
    setenv(overrun_variable, overrun_bytes, 1);
    setenv("MILLPOND_OPTIONS", "policy=direct", 1);
    execlp("compute-sanitizer", "compute-sanitizer", "--error-exitcode", "9", self.c_str(),
           "--here", "compute_sanitizer_reports_an_overrun_under_the_direct_policy", nullptr);
    check::skip("compute-sanitizer is not on PATH");
  });
  if (check::contains(result.output, "no usable GPU")) check::skip("no usable GPU");
  return result;
}

/// The overrun stays within the padding after the block, where only the sanitizer can notice it.
void write_past_a_block(std::size_t overrun_bytes) {
  require();
  constexpr std::size_t bytes = 4000;
  const stream a;
  void* block;
  CHECK_OK(millpond_malloc_async(&block, bytes, a));
  fill(block, bytes + overrun_bytes, 1, a);
  CHECK_CUDA(cudaStreamSynchronize(a));
  CHECK_OK(millpond_free_async(block, a));
}

}  // namespace

TEST(compute_sanitizer_reports_an_overrun_under_the_direct_policy) {
  if (const char* overrun_bytes = std::getenv(overrun_variable)) {
    return write_past_a_block(std::stoul(overrun_bytes));
  }
  const auto sound = sanitize("0");
  CHECK_CONTAINS(sound.output, "ERROR SUMMARY: 0 errors");
  CHECK_EQ(sound.exit_code, 0);
  const auto planted = sanitize("4");
  CHECK_CONTAINS(planted.output, "Invalid __global__ write of size 4");
  CHECK_NE(planted.exit_code, 0);
}
