// millpond::vector<T> and millpond::scalar<T>: typed buffers. Include <millpond/buffer.hpp>.
#ifndef MILLPOND_BUFFER_TYPED_HPP
#define MILLPOND_BUFFER_TYPED_HPP

#include <millpond/buffer/untyped.hpp>

#include <cstddef>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

namespace millpond {

/// Uninitialised elements. Each call that buffer also has means the same, counted in elements.
template <class T>
class vector {
  static_assert(std::is_trivially_copyable_v<T>, "the elements are copied as bytes");

 public:
  using value_type = T;
  using size_type = std::size_t;
  using iterator = T*;
  using const_iterator = const T*;

  template <bool ZeroIsPerThread = MILLPOND_ZERO_IS_PER_THREAD>
  vector() noexcept
      : bytes_(buffer::unallocated{},
               ZeroIsPerThread ? MILLPOND_STREAM_PER_THREAD : MILLPOND_STREAM_LEGACY, nullptr,
               alignof(T)) {}
  vector(std::size_t count, stream_view stream)
      : vector(count, stream, allocator::default_for_stream(stream)) {}
  vector(std::size_t count, stream_view stream, const allocator& owner)
      : bytes_(bytes_for(count), stream, owner, alignof(T)) {}
  vector(const vector& other, stream_view stream) : bytes_(other.bytes_, stream) {}

  T* data() noexcept { return static_cast<T*>(bytes_.data()); }
  const T* data() const noexcept { return static_cast<const T*>(bytes_.data()); }
  T* begin() noexcept { return data(); }
  const T* begin() const noexcept { return data(); }
  T* end() noexcept { return data() + size(); }
  const T* end() const noexcept { return data() + size(); }
  std::size_t size() const noexcept { return bytes_.size() / sizeof(T); }
  std::size_t size_bytes() const noexcept { return bytes_.size(); }
  std::size_t capacity() const noexcept { return bytes_.capacity() / sizeof(T); }
  bool empty() const noexcept { return bytes_.empty(); }
  stream_view stream() const noexcept { return bytes_.stream(); }
  const allocator& get_allocator() const noexcept { return bytes_.get_allocator(); }

  void resize(std::size_t count) { bytes_.resize(bytes_for(count)); }
  void reserve(std::size_t count) { bytes_.reserve(bytes_for(count)); }
  void shrink_to_fit() { bytes_.shrink_to_fit(); }
  void clear() noexcept { bytes_.clear(); }
  void set_stream(stream_view stream) { bytes_.set_stream(stream); }
  void declare_use(stream_view stream) const { bytes_.declare_use(stream); }

  /// Queues a write of host data to the elements from `first` on. The source may be overwritten as
  /// soon as the call returns.
  void write(std::size_t first, const T* from, std::size_t count) {
    check_range(first, count);
    if (count == 0) return;
    detail::check(millpond_upload_to(get_allocator().get(), data() + first, from, count * sizeof(T),
                                     stream()));
    bytes_.cover_own_work();
  }
  /// Reads the elements from `first` on, after the work queued on the stream. The host waits.
  void read(std::size_t first, T* to, std::size_t count) const {
    check_range(first, count);
    if (count == 0) return;
    detail::check(
        millpond_download(get_allocator().get(), to, data() + first, count * sizeof(T), stream()));
  }

  /// One element, as `write`.
  void set_element(std::size_t index, const T& value) { write(index, &value, 1); }
  /// One element, as `read`.
  T element(std::size_t index) const {
    // T need not have a default constructor.
    alignas(T) unsigned char storage[sizeof(T)];
    read(index, reinterpret_cast<T*>(storage), 1);
    return *std::launder(reinterpret_cast<T*>(storage));
  }

  /// Gives up the memory as bytes, and becomes empty.
  buffer release() noexcept { return std::move(bytes_); }

  void swap(vector& other) noexcept { bytes_.swap(other.bytes_); }
  friend void swap(vector& a, vector& b) noexcept { a.swap(b); }

 private:
  friend class pending_upload<T>;

  explicit vector(buffer&& bytes) noexcept : bytes_(std::move(bytes)) {}

  static std::size_t bytes_for(std::size_t count) { return detail::array_bytes(count, sizeof(T)); }

  void check_range(std::size_t first, std::size_t count) const {
    if (first <= size() && count <= size() - first) return;
    throw std::out_of_range(std::to_string(count) + " elements from index " +
                            std::to_string(first) + " do not fit a millpond::vector of " +
                            std::to_string(size()));
  }

  buffer bytes_;
};

/// One value, such as a count that a kernel produces.
template <class T>
class scalar {
 public:
  using value_type = T;

  /// Uninitialised.
  explicit scalar(stream_view stream) : one_(1, stream) {}
  scalar(stream_view stream, const allocator& owner) : one_(1, stream, owner) {}

  /// Holding `value`. It is named, because a constructor would take `(0, 0)` in two ways.
  static scalar of(const T& value, stream_view stream) {
    return of(value, stream, allocator::default_for_stream(stream));
  }
  static scalar of(const T& value, stream_view stream, const allocator& owner) {
    vector<T> one(0, stream, owner);
    detail::with_one_switch(owner, [&] {
      one.resize(1);
      one.set_element(0, value);
    });
    return scalar(std::move(one));
  }

  T* data() noexcept { return one_.data(); }
  const T* data() const noexcept { return one_.data(); }
  stream_view stream() const noexcept { return one_.stream(); }
  const allocator& get_allocator() const noexcept { return one_.get_allocator(); }

  /// The value after the work queued on the stream. The host waits.
  T value() const { return one_.element(0); }
  /// Queues a write. The host does not wait for the stream.
  void set_value(const T& value) { one_.set_element(0, value); }
  void set_stream(stream_view stream) { one_.set_stream(stream); }
  void declare_use(stream_view stream) const { one_.declare_use(stream); }

 private:
  explicit scalar(vector<T>&& one) noexcept : one_(std::move(one)) {}

  vector<T> one_;
};

}  // namespace millpond

#endif  // MILLPOND_BUFFER_TYPED_HPP
