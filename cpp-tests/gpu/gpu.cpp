// The host side of the GPU tests' shared parts.
#include "gpu.hpp"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>

namespace gpu {
namespace {

constexpr std::size_t shared_capacity = 64 * kib;
char* shared_start;
std::atomic<std::size_t> shared_used;

}  // namespace

void require() {
  // Loading a kernel at its first launch can wait for a gate. So can a stream that shares a
  // hardware queue with a gated one.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "16", 1);
  const cudaError_t error = cudaSetDevice(0);
  if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver ||
      error == cudaErrorStubLibrary) {
    check::skip(std::string("no usable GPU: ") + cudaGetErrorName(error));
  }
  CHECK_CUDA(error);
  CHECK_CUDA(cudaHostAlloc(reinterpret_cast<void**>(&shared_start), shared_capacity,
                           cudaHostAllocMapped | cudaHostAllocPortable));
  std::memset(shared_start, 0, shared_capacity);
  shared_used = 0;
}

void succeeded(int code, const char* text, const char* file, int line) {
  if (code == 0) return;
  // The runtime numbers its errors as the driver does.
  check::fail(file, line,
              std::string(text) + " gave " + std::to_string(code) + ", " +
                  cudaGetErrorName(cudaError_t(code)));
}

void* symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(driver != nullptr);
  void* const found = dlsym(driver, name);
  if (found == nullptr) FAIL(std::string("the driver has no ") + name);
  return found;
}

CUcontext current_context() {
  CUcontext context;
  CHECK_CUDA(DRIVER(cuCtxGetCurrent)(&context));
  return context;
}

bool eventually(const std::function<bool()>& holds, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

bool is_idle(cudaStream_t on) { return DRIVER(cuStreamQuery)(on) == CUDA_SUCCESS; }

bool overlap(const void* first, const void* second, std::size_t bytes_each) {
  const auto a = std::uintptr_t(first), b = std::uintptr_t(second);
  return a < b + bytes_each && b < a + bytes_each;
}

void check_drains(const millpond::allocator& allocator) {
  CHECK_CUDA(cudaDeviceSynchronize());
  // A thread of the driver tells the allocator of a graph's end, a little after it.
  const auto empty = [&] {
    allocator.synchronize();
    allocator.trim();
    const auto now = allocator.stats();
    CHECK_EQ(now.reserved_bytes,
             now.live_bytes + now.cached_bytes + now.waiting_bytes + now.graph_bytes);
    return now.reserved_bytes == 0;
  };
  if (!eventually(empty, 3s)) FAIL("memory is left: " + allocator.snapshot().substr(0, 1500));
}

void* shared_bytes(std::size_t bytes) {
  const std::size_t rounded = (bytes + 63) / 64 * 64;
  const std::size_t offset = shared_used.fetch_add(rounded);
  CHECK_LE(offset + rounded, shared_capacity);
  return shared_start + offset;
}

stream::stream(unsigned flags) { CHECK_CUDA(cudaStreamCreateWithFlags(&handle_, flags)); }

void stream::destroy() {
  // After a fault this fails too, and the case that caused it has checked what it wanted.
  if (handle_ != nullptr) cudaStreamDestroy(std::exchange(handle_, nullptr));
}

void order(cudaStream_t earlier, cudaStream_t later) {
  cudaEvent_t event;
  CHECK_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  CHECK_CUDA(cudaEventRecord(event, earlier));
  CHECK_CUDA(cudaStreamWaitEvent(later, event));
  CHECK_CUDA(cudaEventDestroy(event));
}

void gate::open() {
  if (expired()) FAIL("the gate gave up: the host waited for the GPU while it was closed");
  release();
}

auditor::auditor() : first_(static_cast<mismatch*>(shared_bytes(sizeof(mismatch)))) {}

std::string auditor::findings() const {
  CHECK_CUDA(cudaDeviceSynchronize());
  if (first_->seen == 0) return "";
  std::ostringstream text;
  text << std::hex << std::showbase << "the word at " << first_->address << " is " << first_->found
       << " where " << first_->expected << " was written";
  return text.str();
}

late_writer::late_writer(void* block, std::size_t bytes, cudaStream_t on) : gate_(on) {
  fill(block, bytes, 0xdeaddead, on);
}

std::string late_writer::harm_to(void* next, std::size_t bytes, cudaStream_t on,
                                 std::chrono::milliseconds head_start) {
  constexpr std::uint32_t precious = 0x600dda7a;
  fill(next, bytes, precious, on);
  // This runs out if the stream was made to wait for the late write, which is one right answer.
  eventually([&] { return is_idle(on); }, head_start);
  gate_.open();
  CHECK_CUDA(cudaDeviceSynchronize());
  const auditor audit;
  audit.expect(next, bytes, precious, on);
  return audit.findings();
}

graph::graph(cudaStream_t on, cudaStreamCaptureMode mode, const std::function<void()>& queue) {
  CHECK_CUDA(cudaStreamBeginCapture(on, mode));
  queue();
  CHECK_CUDA(cudaStreamEndCapture(on, &graph_));
}

void graph::launch(cudaStream_t on) {
  if (executable_ == nullptr) CHECK_CUDA(cudaGraphInstantiate(&executable_, graph_, 0));
  CHECK_CUDA(cudaGraphLaunch(executable_, on));
}

void graph::keep_only_executable() {
  if (graph_ != nullptr) CHECK_CUDA(cudaGraphDestroy(std::exchange(graph_, nullptr)));
}

void graph::destroy() {
  keep_only_executable();
  if (executable_ != nullptr) CHECK_CUDA(cudaGraphExecDestroy(std::exchange(executable_, nullptr)));
}

void in_each_capture_mode(const std::function<void(cudaStreamCaptureMode)>& body) {
  check::during("global capture mode");
  body(cudaStreamCaptureModeGlobal);
  check::during("thread-local capture mode");
  body(cudaStreamCaptureModeThreadLocal);
  check::during("relaxed capture mode");
  body(cudaStreamCaptureModeRelaxed);
}

}  // namespace gpu
