// The benchmark's command line, and its output: one line of CSV for each figure.
#include <fnmatch.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <sstream>
#include <thread>

#include "measure.hpp"

namespace {

constexpr const char* usage =
    "usage: benchmark [--rows PATTERNS] [--allocators PATTERNS] [TRACE...]\n"
    "PATTERNS are names or shell patterns, joined by commas: --rows 'hit-1,churn-*'";

/// An allocator that has had this long in a row gets no further turn.
constexpr double enough_seconds = 1;
constexpr int most_turns = 5;

struct request {
  std::string rows = "*";
  std::string allocators = "*";
  std::vector<std::string> traces;
};

request parse(const std::vector<std::string>& words) {
  request asked;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const bool has_value = word + 1 != words.end();
    if (*word == "--rows" && has_value) {
      asked.rows = *++word;
    } else if (*word == "--allocators" && has_value) {
      asked.allocators = *++word;
    } else if (word->rfind('-', 0) == 0) {
      throw std::invalid_argument(usage);
    } else {
      asked.traces.push_back(*word);
    }
  }
  return asked;
}

bool matches(const std::string& patterns, const std::string& name) {
  std::istringstream list(patterns);
  for (std::string pattern; std::getline(list, pattern, ',');) {
    if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0) return true;
  }
  return false;
}

void print_heading() {
  cudaDeviceProp card;
  int driver;
  bench::must(cudaGetDeviceProperties(&card, 0));
  bench::must(cudaDriverGetVersion(&driver));
  std::printf("# %s, driver for CUDA %d.%d, %u CPUs\n", card.name, driver / 1000,
              driver % 1000 / 10, std::thread::hardware_concurrency());
  std::puts("row,allocator,unit,median,lowest,highest");
}

/// What one allocator has given in a row so far.
struct tally {
  std::string allocator;
  std::vector<bench::figure> figures = {};
  double seconds = 0;
  bool failed = false;
};

/// A failure, such as a peer that runs out of memory, is a result too: the run goes on.
void take_turn(const bench::row& row, tally& so_far) {
  const auto start = bench::clock::now();
  try {
    auto figures =
        row.run([&](const auto& tuned) { return bench::make_contender(so_far.allocator, tuned); });
    for (std::size_t i = 0; i < so_far.figures.size(); ++i) {
      const auto& earlier = so_far.figures[i].samples;
      figures[i].samples.insert(figures[i].samples.end(), earlier.begin(), earlier.end());
    }
    so_far.figures = std::move(figures);
  } catch (const std::exception& error) {
    so_far.failed = true;
    std::fprintf(stderr, "%s with %s: %s\n", row.name.c_str(), so_far.allocator.c_str(),
                 error.what());
  }
  cudaGetLastError();
  so_far.seconds += bench::nanoseconds_since(start) / 1e9;
}

/// A host's speed can change by half within seconds, so the allocators take turns.
void measure(const bench::row& row, std::vector<tally> tallies) {
  for (int turn = 0; turn < (row.is_timed ? most_turns : 1); ++turn) {
    for (auto& each : tallies) {
      if (!each.failed && each.seconds < enough_seconds) take_turn(row, each);
    }
  }
  for (auto& each : tallies) {
    if (each.failed) {
      std::printf("%s,%s,failed,,,\n", row.name.c_str(), each.allocator.c_str());
      continue;
    }
    for (auto& [unit, samples, suffix] : each.figures) {
      std::sort(samples.begin(), samples.end());
      std::printf("%s%s,%s,%s,%.6g,%.6g,%.6g\n", row.name.c_str(), suffix.c_str(),
                  each.allocator.c_str(), unit, samples[samples.size() / 2], samples.front(),
                  samples.back());
    }
  }
}

/// The row of the Rust buffer is a Rust program, which lies beside this one and prints its own
/// lines.
void measure_rust_buffer() {
  const auto program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("buffer_speed");
  char* const arguments[] = {const_cast<char*>(program.c_str()), nullptr};
  pid_t child;
  int status = 1;
  if (posix_spawn(&child, arguments[0], nullptr, nullptr, arguments, environ) == 0) {
    waitpid(child, &status, 0);
  }
  if (status == 0) return;
  std::puts("rust-buffer,millpond,failed,,,");
  std::fprintf(stderr, "%s failed\n", program.c_str());
}

void run(const request& asked) {
  if (const cudaError_t error = cudaSetDevice(0); error != cudaSuccess) {
    throw std::runtime_error(std::string("no usable GPU: ") + cudaGetErrorString(error));
  }
  bench::launch_tiny_kernel(nullptr, bench::numbered_stream(0));
  bench::must(cudaGetLastError());
  bench::must(cudaDeviceSynchronize());
  bench::pin_thread(1);

  auto rows = bench::synthetic_rows();
  for (const auto& path : asked.traces) {
    for (auto& row : bench::trace_rows(path)) rows.push_back(std::move(row));
  }
  print_heading();
  bool any = matches(asked.rows, "rust-buffer");
  if (any) measure_rust_buffer();
  for (const auto& row : rows) {
    if (!matches(asked.rows, row.name)) continue;
    const auto start = bench::clock::now();
    std::vector<tally> tallies;
    for (const auto& allocator : row.allocators) {
      if (matches(asked.allocators, allocator)) tallies.push_back({allocator});
    }
    any |= !tallies.empty();
    measure(row, std::move(tallies));
    std::fprintf(stderr, "%s took %.1f s\n", row.name.c_str(),
                 bench::nanoseconds_since(start) / 1e9);
  }
  if (any) return;
  std::string names = " rust-buffer";
  for (const auto& row : rows) names += " " + row.name;
  throw std::invalid_argument("no row and allocator match. The rows are:" + names);
}

}  // namespace

int main(int count, char** arguments) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  run(parse({arguments + 1, arguments + count}));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
