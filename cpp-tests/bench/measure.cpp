// Threads, their CPUs, and the sampling of their progress.
#include "measure.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <future>
#include <thread>

namespace bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t rates_per_turn = 3;

/// The CPUs that the process may use, with the second threads of each core last.
std::vector<int> usable_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) throw std::runtime_error("no CPU set");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  std::stable_partition(cpus.begin(), cpus.end(), [](int cpu) {
    std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                           "/topology/thread_siblings_list");
    int first = 0;
    return !(siblings >> first) || first == cpu;
  });
  return cpus;
}

struct alignas(128) progress {
  std::atomic<std::uint64_t> units{0};
  std::atomic<bool> started{false};
};

}  // namespace

void pin_thread(std::size_t rank) {
  static const std::vector<int> cpus = usable_cpus();
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(cpus[rank % cpus.size()], &one);
  if (sched_setaffinity(0, sizeof one, &one) != 0) throw std::runtime_error("cannot pin a thread");
}

cudaStream_t numbered_stream(std::size_t index) {
  static std::vector<cudaStream_t> streams;
  while (streams.size() <= index) {
    must(cudaStreamCreateWithFlags(&streams.emplace_back(), cudaStreamNonBlocking));
  }
  return streams[index];
}

std::vector<double> sample_rates(const std::vector<step>& steps, std::uint64_t warm_units) {
  std::vector<progress> threads(steps.size());
  alignas(128) std::atomic<bool> stop{false};
  const auto work = [&](std::size_t index) {
    try {
      pin_thread(index);
      must(cudaSetDevice(0));
      std::uint64_t units = steps[index]();
      threads[index].started = true;
      // A thread's first calls set things up in the driver, which others' tight loops can starve.
      for (const auto& other : threads) {
        while (!stop && !other.started) std::this_thread::sleep_for(1ms);
      }
      while (!stop.load(std::memory_order_relaxed)) {
        units += steps[index]();
        threads[index].units.store(units, std::memory_order_relaxed);
      }
    } catch (...) {
      stop = true;
      throw;
    }
  };
  const auto total = [&] {
    std::uint64_t sum = 0;
    for (const auto& thread : threads) sum += thread.units.load(std::memory_order_relaxed);
    return sum;
  };
  const auto sleep_until = [&](auto done) {
    while (!stop && !done()) std::this_thread::sleep_for(5ms);
  };

  std::vector<std::future<void>> workers;
  for (std::size_t index = 0; index < steps.size(); ++index) {
    workers.push_back(std::async(std::launch::async, work, index));
  }
  for (const auto& thread : threads) sleep_until([&] { return thread.started.load(); });
  const auto began = clock::now();
  std::this_thread::sleep_for(50ms);
  sleep_until([&] { return total() >= warm_units || clock::now() - began > 500ms; });

  std::vector<double> rates;
  while (rates.size() < rates_per_turn) {
    const auto start = clock::now();
    const std::uint64_t before = total();
    std::this_thread::sleep_for(25ms);
    // Progress is seen a step at a time, so a sample needs several steps from each thread.
    sleep_until([&] { return total() - before >= 16 * steps.size(); });
    const std::uint64_t units = total() - before;
    rates.push_back(double(units) * 1e9 / nanoseconds_since(start));
  }
  stop = true;
  for (auto& worker : workers) worker.get();
  must(cudaDeviceSynchronize());
  return rates;
}

}  // namespace bench
