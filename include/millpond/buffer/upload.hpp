// Uploads that cannot race, and the matching download. Include <millpond/buffer.hpp>.
#ifndef MILLPOND_BUFFER_UPLOAD_HPP
#define MILLPOND_BUFFER_UPLOAD_HPP

#include <millpond/buffer/typed.hpp>

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace millpond {

/// Data on its way to the device. It has no pointer to offer until a stream has taken it, so no
/// kernel can read it early.
template <class T>
class pending_upload {
  static_assert(alignof(T) <= 256, "an upload is aligned to 256 bytes");

 public:
  /// Starts the copy. The source may be overwritten as soon as this returns.
  pending_upload(const T* from, std::size_t count, const allocator& owner)
      : owner_(owner), bytes_(detail::array_bytes(count, sizeof(T))) {
    millpond_upload* started = nullptr;
    detail::check(millpond_upload_begin(owner_.get(), from, bytes_, &started));
    upload_.reset(started);
  }

  /// Makes the stream wait for the copy, on the GPU, and gives the data. It can succeed only once.
  vector<T> take(stream_view stream) {
    if (!upload_) throw error(MILLPOND_INVALID_ARGUMENT, "the upload was already taken or moved");
    buffer taken(buffer::unallocated{}, stream, owner_, alignof(T));
    detail::check(millpond_upload_take(upload_.get(), stream, &taken.data_));
    static_cast<void>(upload_.release());
    taken.size_ = taken.capacity_ = bytes_;
    taken.history_ = buffer::history::moved;
    return vector<T>(std::move(taken));
  }

 private:
  struct discard {
    void operator()(millpond_upload* upload) const noexcept { millpond_upload_discard(upload); }
  };

  allocator owner_;
  std::size_t bytes_;
  std::unique_ptr<millpond_upload, discard> upload_;
};

/// Starts an upload before the stream that will use it is known; by default, to the current device.
template <class T>
[[nodiscard]] pending_upload<T> begin_upload(const T* from, std::size_t count,
                                             const allocator& owner = allocator()) {
  return pending_upload<T>(from, count, owner);
}

/// Host data as a vector on `stream`. The source may be overwritten as soon as this returns.
template <class T>
[[nodiscard]] vector<T> upload(const T* from, std::size_t count, stream_view stream,
                               const allocator& owner) {
  vector<T> taken(0, stream, owner);
  detail::with_one_switch(owner, [&] { taken = begin_upload(from, count, owner).take(stream); });
  return taken;
}
template <class T>
[[nodiscard]] vector<T> upload(const T* from, std::size_t count, stream_view stream) {
  return upload(from, count, stream, allocator::default_for_stream(stream));
}

/// The elements after the work queued on the vector's stream. The host waits for that stream only.
template <class T>
[[nodiscard]] std::vector<T> download(const vector<T>& from) {
  std::vector<T> to(from.size());
  from.read(0, to.data(), to.size());
  return to;
}

/// The same, into host memory that has room for all the elements.
template <class T>
void download(T* to, const vector<T>& from) {
  from.read(0, to, from.size());
}

}  // namespace millpond

#endif  // MILLPOND_BUFFER_UPLOAD_HPP
