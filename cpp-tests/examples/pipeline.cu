// An event pipeline on 8 threads and 16 streams: pinned input, two kernels, pinned output. Every
// buffer is allocated for its event and dropped while work on it may still be queued. It runs under
// each policy, checks every event's result, and compares the rates.
#include <chrono>
#include <cstdio>
#include <future>
#include <millpond/buffer.hpp>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

namespace {

using namespace std::chrono_literals;
using steady = std::chrono::steady_clock;

void must(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

__global__ void calibrate(const unsigned* raw, unsigned* hits, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) hits[i] = 3 * raw[i] + 1;
}

__global__ void pair_up(const unsigned* hits, unsigned* pairs, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) pairs[i] = hits[i] + 2 * hits[count - 1 - i];
}

struct allocators {
  millpond::allocator device, pinned;
};

/// Queues its work when it is made. Only the output is kept: the other buffers go back at once.
class event {
 public:
  event(unsigned number, cudaStream_t stream, const allocators& from)
      : first_(number * 1'000'003),
        count_(256 + number * 7919 % 16'384),
        stream_(stream),
        output_(count_, stream, from.pinned) {
    millpond::vector<unsigned> input(count_, stream, from.pinned);
    millpond::vector<unsigned> raw(count_, stream, from.device);
    millpond::vector<unsigned> hits(count_, stream, from.device);
    millpond::vector<unsigned> pairs(count_, stream, from.device);
    std::iota(input.data(), input.data() + count_, first_);

    const std::size_t bytes = count_ * sizeof(unsigned);
    const unsigned blocks = (count_ + 255) / 256;
    must(cudaMemcpyAsync(raw.data(), input.data(), bytes, cudaMemcpyHostToDevice, stream));
    calibrate<<<blocks, 256, 0, stream>>>(raw.data(), hits.data(), count_);
    pair_up<<<blocks, 256, 0, stream>>>(hits.data(), pairs.data(), count_);
    must(cudaGetLastError());
    must(cudaMemcpyAsync(output_.data(), pairs.data(), bytes, cudaMemcpyDeviceToHost, stream));
  }

  void wait_and_validate() const {
    must(cudaStreamSynchronize(stream_));
    const auto hit = [this](unsigned i) { return 3 * (first_ + i) + 1; };
    for (unsigned i = 0; i < count_; ++i) {
      if (output_.data()[i] != hit(i) + 2 * hit(count_ - 1 - i)) {
        throw std::runtime_error("an event's output is wrong");
      }
    }
  }

 private:
  unsigned first_, count_;
  cudaStream_t stream_;
  millpond::vector<unsigned> output_;
};

/// Keeps an event in flight on each of two streams until the deadline, and counts them.
unsigned process(unsigned thread, const cudaStream_t* streams, const allocators& from,
                 steady::time_point deadline) {
  std::optional<event> in_flight[2];
  unsigned started = 0;
  for (; started < 2 || steady::now() < deadline; ++started) {
    auto& slot = in_flight[started % 2];
    if (slot) slot->wait_and_validate();
    slot.emplace(started * 8 + thread, streams[started % 2], from);
  }
  for (const auto& slot : in_flight) slot->wait_and_validate();
  return started;
}

double events_a_second(const cudaStream_t* streams, const allocators& from, steady::duration span) {
  const auto start = steady::now();
  std::vector<std::future<unsigned>> threads;
  for (unsigned thread = 0; thread < 8; ++thread) {
    threads.push_back(std::async(std::launch::async, process, thread, streams + 2 * thread,
                                 std::cref(from), start + span));
  }
  unsigned events = 0;
  for (auto& thread : threads) events += thread.get();
  return events / ((steady::now() - start) / 1.0s);
}

double run(const std::string& policy, const cudaStream_t* streams) {
  const allocators from{millpond::allocator::create("policy=" + policy),
                        millpond::allocator::create("memory=pinned,policy=" + policy)};
  events_a_second(streams, from, 150ms);  // The warm-up.
  const double rate = events_a_second(streams, from, 500ms);
  std::printf("policy=%-6s %8.0f events a second, all valid\n", policy.c_str(), rate);
  return rate;
}

}  // namespace

int main() try {
  if (const cudaError_t error = cudaSetDevice(0)) {
    std::printf("no usable GPU: %s\n", cudaGetErrorName(error));
    return 77;
  }
  cudaStream_t streams[16];
  for (auto& stream : streams) must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const double cache = run("cache", streams);
  run("async", streams);
  const double direct = run("direct", streams);
  std::printf("cache is %.1f times as fast as direct\n", cache / direct);
  for (auto& stream : streams) must(cudaStreamDestroy(stream));
} catch (const std::exception& error) {
  std::printf("%s\n", error.what());
  return 1;
}
