// The simulator, or a real GPU when MILLPOND_TEST_DRIVER is cuda, for tests that run on both.
// The driver is loaded at run time, so that they build with no CUDA installed.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <thread>

#include "fixtures.hpp"

namespace machine {

inline bool is_gpu() {
  const char* driver = std::getenv("MILLPOND_TEST_DRIVER");
  return driver && driver == std::string("cuda");
}

inline const char* options() { return is_gpu() ? "driver=cuda" : "driver=sim"; }

template <class... Arguments>
void cuda(const char* name, Arguments... arguments) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) check::skip("there is no CUDA driver");
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  CHECK(function != nullptr);
  const int code = function(arguments...);
  if (code != 0) FAIL(name + (" gave " + std::to_string(code)));
}

/// Points the default allocators at this machine, and gives a non-blocking stream of device 0.
inline millpond_stream start() {
  CHECK_OK(millpond_configure_defaults(options()));
  if (!is_gpu()) return simulated_stream();
  void* context = nullptr;
  millpond_stream stream = nullptr;
  cuda("cuInit", 0u);
  cuda("cuDevicePrimaryCtxRetain", &context, 0);
  cuda("cuCtxSetCurrent", context);
  cuda("cuStreamCreate", &stream, 1u);
  return stream;
}

inline void synchronize(millpond_stream stream) {
  is_gpu() ? cuda("cuStreamSynchronize", stream) : CHECK_OK(millpond_sim_synchronize(stream));
}

/// Runs `body` on another thread after the stream's work, and waits for it.
inline void run_host_callback(millpond_stream stream, std::function<void()> body) {
  if (is_gpu()) {
    void (*call)(void*) = [](void* user) { (*static_cast<std::function<void()>*>(user))(); };
    cuda("cuLaunchHostFunc", stream, call, static_cast<void*>(&body));
  }
  synchronize(stream);
  if (!is_gpu()) std::thread(body).join();
}

/// Checks that `body` calls no driver function. Only the simulator counts them.
inline void expect_no_driver_call(const std::function<void()>& body) {
  if (is_gpu()) return body();
  const auto before = simulated_calls();
  body();
  CHECK_EQ(simulated_calls(), before);
}

}  // namespace machine
