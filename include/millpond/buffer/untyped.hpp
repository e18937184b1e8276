// millpond::buffer: bytes that belong to a stream. Include <millpond/buffer.hpp>.
#ifndef MILLPOND_BUFFER_UNTYPED_HPP
#define MILLPOND_BUFFER_UNTYPED_HPP

#include <millpond/allocator.hpp>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <utility>

namespace millpond {

template <class T>
class vector;
template <class T>
class pending_upload;

namespace detail {

/// Runs `body` so that all its calls share one switch to the allocator's device.
template <class Body>
void with_one_switch(const allocator& owner, Body body) {
  struct call {
    Body& body;
    std::exception_ptr thrown;
  } pending{body, nullptr};
  const auto run = [](void* user) noexcept {
    try {
      static_cast<call*>(user)->body();
    } catch (...) {
      static_cast<call*>(user)->thrown = std::current_exception();
    }
  };
  // Failing to switch is no reason to leave a free undone. The body's own calls report any fault.
  if (millpond_with_context(owner.get(), run, &pending) != MILLPOND_OK) return body();
  if (pending.thrown) std::rethrow_exception(pending.thrown);
}

}  // namespace detail

/// Uninitialised device or pinned bytes. Its copies, its growth and its free are queued on its
/// stream, which must outlive it. A call that throws leaves the buffer as it was.
class buffer {
 public:
  /// Empty, on stream 0. It takes the default allocator when it first grows.
  template <bool ZeroIsPerThread = MILLPOND_ZERO_IS_PER_THREAD>
  buffer() noexcept
      : buffer(unallocated{}, ZeroIsPerThread ? MILLPOND_STREAM_PER_THREAD : MILLPOND_STREAM_LEGACY,
               nullptr, 0) {}

  /// From the default allocator of the stream's device.
  buffer(std::size_t bytes, stream_view stream)
      : buffer(bytes, stream, allocator::default_for_stream(stream)) {}

  /// Alignment 0 means 256. The buffer keeps its alignment when it grows.
  buffer(std::size_t bytes, stream_view stream, const allocator& owner, std::size_t alignment = 0)
      : buffer(unallocated{}, stream, owner, alignment) {
    on_own_stream([&] { data_ = owner_.allocate(bytes, stream_, alignment_); });
    size_ = capacity_ = bytes;
  }

  /// A copy of the bytes, from the same allocator and on the same stream.
  buffer(const buffer& other) : buffer(other, other.stream_) {}

  /// A copy on another stream. It follows the work queued on the original's stream, and comes
  /// before that stream's later work.
  buffer(const buffer& other, stream_view stream)
      : buffer(unallocated{}, stream, other.owner_, other.alignment_) {
    if (other.size_ == 0) return;
    detail::with_one_switch(owner_, [&] {
      data_ = owner_.allocate(other.size_, stream_, alignment_);
      size_ = capacity_ = other.size_;
      order(other.stream_, stream_);
      copy_from(other);
      order(stream_, other.stream_);
      other.cover_own_work();
    });
  }

  /// Leaves `other` empty, with its stream and its allocator.
  buffer(buffer&& other) noexcept
      : buffer(unallocated{}, other.stream_, other.owner_, other.alignment_) {
    swap(other);
  }

  /// Takes the stream and the allocator of `other` too.
  buffer& operator=(const buffer& other) {
    if (this == &other) return *this;
    const auto replace = [&] { buffer(other).swap(*this); };
    other.size_ != 0 && owner_ == other.owner_ ? detail::with_one_switch(owner_, replace)
                                               : replace();
    return *this;
  }
  buffer& operator=(buffer&& other) noexcept {
    buffer(std::move(other)).swap(*this);
    return *this;
  }

  ~buffer() {
    if (data_) on_own_stream([this] { deallocate(); });
  }

  void* data() noexcept { return data_; }
  const void* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  std::size_t capacity() const noexcept { return capacity_; }
  bool empty() const noexcept { return size_ == 0; }
  stream_view stream() const noexcept { return stream_; }
  /// Null for a default-constructed buffer that has never grown.
  const allocator& get_allocator() const noexcept { return owner_; }

  /// Keeps the bytes that fit, and leaves new ones uninitialised. Growth is exact.
  void resize(std::size_t bytes) {
    reserve(bytes);
    size_ = bytes;
  }
  void reserve(std::size_t bytes) {
    if (bytes > capacity_) reallocate(bytes);
  }
  void shrink_to_fit() {
    if (size_ < capacity_) reallocate(size_);
  }
  /// Keeps the capacity.
  void clear() noexcept { size_ = 0; }

  /// Moves to another stream, which waits on the GPU for the work queued on the old one.
  /// The old stream may be destroyed afterwards.
  void set_stream(stream_view stream) {
    const bool reachable = stream_is_reachable();
    if (stream.get() == stream_.get() && reachable) return;
    if (data_) {
      detail::with_one_switch(owner_, [&] { order(stream_, stream); });
      const bool left = !reachable || history_ == history::left_a_thread;
      history_ = left ? history::left_a_thread : history::moved;
    }
    stream_ = stream;
    thread_ = thread_of(stream);
  }

  /// Keeps the memory from reuse until the work already queued on another stream has finished.
  void declare_use(stream_view stream) const {
    if (data_) detail::with_one_switch(owner_, [&] { owner_.declare_use(data_, stream); });
  }

  void swap(buffer& other) noexcept {
    owner_.swap(other.owner_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
    std::swap(alignment_, other.alignment_);
    std::swap(stream_, other.stream_);
    std::swap(thread_, other.thread_);
    std::swap(history_, other.history_);
  }
  friend void swap(buffer& a, buffer& b) noexcept { a.swap(b); }

 private:
  template <class T>
  friend class vector;
  template <class T>
  friend class pending_upload;

  /// Where work on the block may be pending. It decides how to free when the stream is another
  /// thread's per-thread stream, which this thread has no handle for.
  enum class history : unsigned char {
    on_its_origin,  // On the stream that allocated it.
    moved,          // On the buffer's stream, which is not that one.
    left_a_thread,  // Also on a per-thread stream that the buffer's stream could not wait for.
  };

  struct unallocated {};

  buffer(unallocated, stream_view stream, const allocator& owner, std::size_t alignment) noexcept
      : owner_(owner), alignment_(alignment), stream_(stream), thread_(thread_of(stream)) {}

  static std::uint64_t thread_of(stream_view stream) noexcept {
    return stream.get() == MILLPOND_STREAM_PER_THREAD ? millpond_thread_serial() : 0;
  }

  bool stream_is_reachable() const noexcept { return thread_ == thread_of(stream_); }

  /// For an allocation or a free. A warm one needs no switch, except that every question about
  /// the per-thread stream must be asked in its context.
  template <class Body>
  void on_own_stream(Body body) const {
    thread_ != 0 ? detail::with_one_switch(owner_, body) : body();
  }

  void deallocate() const noexcept {
    if (history_ != history::left_a_thread && stream_is_reachable()) {
      owner_.deallocate(data_, stream_);
    } else if (history_ == history::on_its_origin) {
      owner_.deallocate_on_origin(data_);
    } else {
      owner_.deallocate_sync(data_);
    }
  }

  /// Called after queuing work on `stream_`, which on another thread is not the stream that the
  /// free will follow.
  void cover_own_work() const {
    if (!stream_is_reachable()) declare_use(stream_);
  }

  void order(stream_view earlier, stream_view later) const {
    if (earlier.get() == later.get()) return;
    detail::check(millpond_order_streams(owner_.get(), earlier, later));
  }

  void copy_from(const buffer& other) {
    if (other.size_ == 0) return;
    // The host may read pinned memory as soon as the call returns.
    const auto copy = owner_.is_pinned() ? millpond_download : millpond_copy;
    detail::check(copy(owner_.get(), data_, other.data_, other.size_, stream_));
  }

  void reallocate(std::size_t new_capacity) {
    const allocator owner = owner_ ? owner_ : allocator::default_for_stream(stream_);
    detail::with_one_switch(owner, [&] {
      buffer fresh(new_capacity, stream_, owner, alignment_);
      fresh.copy_from(*this);
      fresh.size_ = size_;
      swap(fresh);
    });
  }

  allocator owner_;
  void* data_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
  std::size_t alignment_;
  stream_view stream_;
  std::uint64_t thread_;  // Whose per-thread stream `stream_` is; 0 for any other stream.
  history history_ = history::on_its_origin;
};

}  // namespace millpond

#endif  // MILLPOND_BUFFER_UNTYPED_HPP
