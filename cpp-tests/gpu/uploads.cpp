// Uploads cannot race. cudaMemcpy of 1 MiB from ordinary memory returns before the data arrives, so
// a kernel on a non-blocking stream nearly always reads stale words after it.
#include <algorithm>
#include <millpond/buffer.hpp>
#include <numeric>
#include <vector>

#include "gpu.hpp"

using namespace gpu;

TEST(ten_thousand_uploads_are_never_stale) {
  require();
  const stream consumers[2];
  const auditor audit;
  std::vector<std::uint32_t> words(mib / 4, 1);
  for (std::uint32_t round = 1; round <= 10'000; ++round) {
    const cudaStream_t on = consumers[round / 2 % 2];
    const auto data = round % 2 == 0 ? millpond::upload(words.data(), words.size(), on)
                                     : millpond::begin_upload(words.data(), words.size()).take(on);
    audit.expect(data.data(), mib, round, on);
    std::fill(words.begin(), words.end(), round + 1);  // The source may be overwritten at once.
  }
  CHECK_INTACT(audit);
}

TEST(an_upload_waits_for_no_unrelated_work) {
  require();
  const stream unrelated, consumer;
  const auditor audit;
  const std::vector<std::uint32_t> words(mib / 4, 7);
  gate elsewhere(unrelated), ahead(consumer);
  const auto data = millpond::begin_upload(words.data(), words.size()).take(consumer);
  audit.expect(data.data(), mib, 7, consumer);
  ahead.open();
  CHECK_CUDA(cudaStreamSynchronize(consumer));
  elsewhere.open();
  CHECK_INTACT(audit);
}

TEST(a_large_upload_and_download_go_through_bounded_staging) {
  require();
  const stream a;
  std::vector<std::uint32_t> sent(256 * mib / 4 + 3), received(sent.size());
  std::iota(sent.begin(), sent.end(), 0);
  millpond::download(received.data(), millpond::upload(sent.data(), sent.size(), a));
  CHECK(received == sent);
  CHECK_LE(millpond::allocator::default_pinned().stats().peak_reserved_bytes, 128 * mib);
}
