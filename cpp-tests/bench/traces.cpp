// The workloads that replay a log in RMM's format: warm speed, memory held, and tight limits.
//
// The reader takes a log exactly as RMM or Millpond writes it. `millpond replay` is the tool for
// logs that have been edited or cut.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <utility>

#include "measure.hpp"

namespace bench {
namespace {

struct call {
  bool allocates;
  std::size_t block;
  std::size_t bytes;
  cudaStream_t stream;
};

struct trace {
  std::vector<call> calls;  ///< Ends with a free of each block that the log left live.
  std::size_t blocks = 0;
  std::size_t peak_live_bytes = 0;
};

/// Gives each stream of a log a real one.
class stream_table {
 public:
  cudaStream_t operator()(const std::string& handle, const std::string& thread) {
    const std::uint64_t value = handle == "(nil)" ? 0 : std::stoull(handle, nullptr, 16);
    if (value <= 1) return cudaStreamLegacy;
    const std::pair key{value, value == 2 ? thread : ""};
    return numbered_stream(indices_.try_emplace(key, indices_.size()).first->second);
  }

 private:
  std::map<std::pair<std::uint64_t, std::string>, std::size_t> indices_;
};

trace read_trace(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) throw std::runtime_error("cannot read " + path);
  if (line != "Thread,Time,Action,Pointer,Size,Stream") {
    throw std::runtime_error(path + " does not begin with the heading of RMM's logs");
  }
  trace result;
  stream_table streams;
  std::map<std::string, call> live;
  std::size_t live_bytes = 0;
  const auto release = [&](auto entry, cudaStream_t stream) {
    result.calls.push_back({false, entry->second.block, entry->second.bytes, stream});
    live_bytes -= entry->second.bytes;
    live.erase(entry);
  };
  for (std::size_t number = 2; std::getline(file, line); ++number) {
    const auto bad_row = [&](const char* cause) {
      return std::runtime_error(path + ":" + std::to_string(number) + ": " + cause);
    };
    std::istringstream fields(line);
    std::string thread, time, action, pointer, size, handle;
    for (auto* field : {&thread, &time, &action, &pointer, &size, &handle}) {
      if (!std::getline(fields, *field, ',')) throw bad_row("fewer than six fields");
    }
    std::size_t bytes;
    cudaStream_t stream;
    try {
      bytes = std::stoull(size);
      stream = streams(handle, thread);
    } catch (const std::logic_error&) {
      throw bad_row("the size or the stream is not a number");
    }
    const auto entry = live.find(pointer);
    if (action == "free" && entry != live.end()) release(entry, stream);
    if (action != "allocate" || bytes == 0) continue;
    if (entry != live.end()) throw bad_row("the pointer is already live");
    result.calls.push_back(live[pointer] = {true, result.blocks++, bytes, stream});
    result.peak_live_bytes = std::max(result.peak_live_bytes, live_bytes += bytes);
  }
  while (!live.empty()) release(live.begin(), live.begin()->second.stream);
  if (result.blocks == 0) throw std::runtime_error(path + " has no allocations");
  return result;
}

/// Replays once, and gives the nanoseconds for each pair. Nothing stays live, even on failure.
double replay(const trace& log, contender& allocator) {
  std::vector<void*> blocks(log.blocks);
  auto next = log.calls.begin();
  const auto start = clock::now();
  try {
    for (; next != log.calls.end(); ++next) {
      if (next->allocates) {
        blocks[next->block] = allocator.allocate(next->bytes, next->stream);
      } else {
        allocator.free(blocks[next->block], next->bytes, next->stream);
      }
    }
  } catch (...) {
    for (++next; next != log.calls.end(); ++next) {
      if (blocks[next->block]) allocator.free(blocks[next->block], next->bytes, next->stream);
    }
    throw;
  }
  const double each = nanoseconds_since(start) / double(log.blocks);
  must(cudaDeviceSynchronize());
  return each;
}

std::vector<figure> warm_time(const trace& log, const factory& make) {
  const auto allocator = make({});
  replay(log, *allocator);
  figure times{"ns", {}};
  const auto start = clock::now();
  while (times.samples.size() < samples_per_figure &&
         (times.samples.size() < 3 || nanoseconds_since(start) < 3e8)) {
    times.samples.push_back(replay(log, *allocator));
  }
  return {times};
}

/// The card's own count is used, so that every allocator is measured alike.
std::vector<figure> memory_held(const trace& log, const factory& make) {
  const double before = double(free_on_card());
  const auto allocator = make({false, 0});
  const auto held_after = [&](int passes, const char* suffix) {
    while (passes-- > 0) replay(log, *allocator);
    const double held = before - double(free_on_card());
    return figure{"x live peak", {held / double(log.peak_live_bytes)}, suffix};
  };
  return {held_after(1, ""), held_after(9, "/10-passes")};
}

std::vector<figure> finishes_within(double factor, const trace& log, const factory& make) {
  const auto allocator = make({false, std::size_t(factor * double(log.peak_live_bytes))});
  try {
    replay(log, *allocator);
    return {{"finished", {1}}};
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    const bool ran_out = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                         cause.find("out of memory") != std::string::npos;
    if (!ran_out) throw;
    return {{"finished", {0}}};
  }
}

}  // namespace

std::vector<row> trace_rows(const std::string& path) {
  const auto log = std::make_shared<const trace>(read_trace(path));
  const std::string name = std::filesystem::path(path).stem();
  const auto limited = [=](const char* factor) {
    return row{std::string("limit-") + factor + "/" + name,
               {"millpond", "millpond-expandable", "cudaMallocAsync", "rmm-pool"},
               [=](const factory& make) { return finishes_within(std::stod(factor), *log, make); },
               untimed};
  };
  return {
      {"replay/" + name,
       {"floor", "millpond", "millpond-expandable", "cudaMallocAsync", "cub", "rmm-pool",
        "rmm-arena", "rmm-binning"},
       [=](const factory& make) { return warm_time(*log, make); }},
      {"memory/" + name,
       {"millpond", "millpond-expandable", "cudaMallocAsync", "cub", "rmm-pool"},
       [=](const factory& make) { return memory_held(*log, make); },
       untimed},
      limited("1.03"),
      limited("1.25"),
  };
}

}  // namespace bench
