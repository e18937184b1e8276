// CCCL: cuda::mr resources that need no RMM. They answer to the spellings of CCCL 2.8 and 3.0, and
// to those of 3.1 and later.
#ifndef MILLPOND_CCCL_HPP
#define MILLPOND_CCCL_HPP

#include <cstddef>
#include <cuda/memory_resource>
#include <cuda/std/version>
#include <millpond/detail/adaptor.hpp>

#if CCCL_VERSION < 3001000 && !defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
#error "Before CCCL 3.1, cuda::mr needs -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE"
#endif

namespace millpond {
namespace detail {

constexpr std::size_t default_alignment = 256;

/// The calls of a cuda::mr resource. `Errors::guard` chooses what a failed allocation throws.
/// `Resource`, the final class, keeps the two kinds of translation unit apart.
template <class Resource, class Adaptor, class Errors>
class resource_calls : public Adaptor, public equal_by_allocator<Resource> {
 public:
  using Adaptor::Adaptor;

  [[nodiscard]] void* allocate(::cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return Errors::guard(
        [&] { return this->get_allocator().allocate(bytes, stream.get(), alignment); });
  }
  void deallocate(::cuda::stream_ref stream, void* block, std::size_t,
                  std::size_t = default_alignment) const noexcept {
    this->get_allocator().deallocate(block, stream.get());
  }
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = default_alignment) const {
    return Errors::guard([&] { return this->get_allocator().allocate_sync(bytes, alignment); });
  }
  void deallocate_sync(void* block, std::size_t, std::size_t = default_alignment) const noexcept {
    this->get_allocator().deallocate_sync(block);
  }

  // The same four, as they were spelled before CCCL 3.1.
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     ::cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }
  [[nodiscard]] void* allocate_async(std::size_t bytes, ::cuda::stream_ref stream) const {
    return allocate(stream, bytes);
  }
  void deallocate_async(void* block, std::size_t bytes, std::size_t,
                        ::cuda::stream_ref stream) const noexcept {
    deallocate(stream, block, bytes);
  }
  void deallocate_async(void* block, std::size_t bytes, ::cuda::stream_ref stream) const noexcept {
    deallocate(stream, block, bytes);
  }
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* block, std::size_t bytes, std::size_t = default_alignment) const noexcept {
    deallocate_sync(block, bytes);
  }
};

template <class Resource, class Errors>
struct device_resource : resource_calls<Resource, adaptor, Errors> {
  using resource_calls<Resource, adaptor, Errors>::resource_calls;
  friend void get_property(const Resource&, ::cuda::mr::device_accessible) noexcept {}
};

template <class Resource, class Errors>
struct pinned_resource : resource_calls<Resource, pinned_adaptor, Errors> {
  using resource_calls<Resource, pinned_adaptor, Errors>::resource_calls;
  friend void get_property(const Resource&, ::cuda::mr::device_accessible) noexcept {}
  friend void get_property(const Resource&, ::cuda::mr::host_accessible) noexcept {}
};

struct own_errors {
  template <class Allocate>
  static void* guard(Allocate allocate) {
    return allocate();
  }
};

}  // namespace detail

inline namespace MILLPOND_STREAM_ZERO_NAMESPACE {

/// A stream-ordered cuda::mr resource of device memory.
class cccl_resource final : public detail::device_resource<cccl_resource, detail::own_errors> {
 public:
  using device_resource::device_resource;
};

/// A stream-ordered cuda::mr resource of pinned host memory.
class cccl_pinned_resource final
    : public detail::pinned_resource<cccl_pinned_resource, detail::own_errors> {
 public:
  using pinned_resource::pinned_resource;
};

}  // namespace MILLPOND_STREAM_ZERO_NAMESPACE
}  // namespace millpond

#endif  // MILLPOND_CCCL_HPP
