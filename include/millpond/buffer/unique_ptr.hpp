// std::unique_ptr over device and pinned memory. Include <millpond/buffer.hpp>.
#ifndef MILLPOND_BUFFER_UNIQUE_PTR_HPP
#define MILLPOND_BUFFER_UNIQUE_PTR_HPP

#include <millpond/allocator.hpp>

#include <cstddef>
#include <memory>
#include <type_traits>

namespace millpond {

namespace detail {

template <millpond_memory Memory>
class deleter {
 public:
  /// Frees to whichever of the process's default allocators the block came from.
  deleter() noexcept : owner_(nullptr) {}
  explicit deleter(const allocator& owner) noexcept : owner_(owner) {}

  /// Frees on the allocation's stream, which must still exist.
  void operator()(const void* ptr) const noexcept {
    millpond_allocator* owner = owner_.get();
    // If this fails the owner stays null, and the release reports the block as unknown.
    if (!owner && Memory == MILLPOND_MEMORY_PINNED) millpond_default_pinned(&owner);
    millpond_release_on_origin(owner, const_cast<void*>(ptr));
  }

 private:
  allocator owner_;
};

template <class T>
using if_single = std::enable_if_t<!std::is_array_v<T>, T>;
template <class T>
using if_array = std::enable_if_t<std::is_array_v<T> && std::extent_v<T> == 0, T>;

template <class T, millpond_memory Memory>
std::unique_ptr<T, deleter<Memory>> make_unique(std::size_t count, stream_view stream,
                                                const allocator& owner) {
  using element = std::remove_extent_t<T>;
  static_assert(std::is_trivially_destructible_v<element>, "no destructor would be run");
  if (owner.is_pinned() != (Memory == MILLPOND_MEMORY_PINNED)) {
    throw error(MILLPOND_INVALID_ARGUMENT,
                Memory == MILLPOND_MEMORY_PINNED
                    ? "make_pinned_unique was given an allocator of device memory"
                    : "make_device_unique was given an allocator of pinned memory");
  }
  void* memory = owner.allocate(array_bytes(count, sizeof(element)), stream, alignof(element));
  return {static_cast<element*>(memory), deleter<Memory>(owner)};
}

}  // namespace detail

/// The two deleters. Each is one type for every element type, allocator and policy.
using device_deleter = detail::deleter<MILLPOND_MEMORY_DEVICE>;
using pinned_deleter = detail::deleter<MILLPOND_MEMORY_PINNED>;

template <class T>
using device_unique_ptr = std::unique_ptr<T, device_deleter>;
template <class T>
using pinned_unique_ptr = std::unique_ptr<T, pinned_deleter>;

/// One uninitialised T in device memory; by default, on the stream's device.
template <class T>
device_unique_ptr<detail::if_single<T>> make_device_unique(stream_view stream,
                                                           const allocator& owner) {
  return detail::make_unique<T, MILLPOND_MEMORY_DEVICE>(1, stream, owner);
}
template <class T>
device_unique_ptr<detail::if_single<T>> make_device_unique(stream_view stream) {
  return make_device_unique<T>(stream, allocator::default_for_stream(stream));
}

/// For `T[]`: `count` uninitialised elements.
template <class T>
device_unique_ptr<detail::if_array<T>> make_device_unique(std::size_t count, stream_view stream,
                                                          const allocator& owner) {
  return detail::make_unique<T, MILLPOND_MEMORY_DEVICE>(count, stream, owner);
}
template <class T>
device_unique_ptr<detail::if_array<T>> make_device_unique(std::size_t count, stream_view stream) {
  return make_device_unique<T>(count, stream, allocator::default_for_stream(stream));
}

/// One uninitialised T in pinned memory, which the host may write at once. After its free, the
/// memory is not reused until the work then queued on `stream` has finished.
template <class T>
pinned_unique_ptr<detail::if_single<T>> make_pinned_unique(
    stream_view stream, const allocator& owner = allocator::default_pinned()) {
  return detail::make_unique<T, MILLPOND_MEMORY_PINNED>(1, stream, owner);
}

/// For `T[]`: `count` uninitialised elements.
template <class T>
pinned_unique_ptr<detail::if_array<T>> make_pinned_unique(
    std::size_t count, stream_view stream, const allocator& owner = allocator::default_pinned()) {
  return detail::make_unique<T, MILLPOND_MEMORY_PINNED>(count, stream, owner);
}

}  // namespace millpond

#endif  // MILLPOND_BUFFER_UNIQUE_PTR_HPP
