// Passes stream 0 to everything that takes a stream. It is built twice, without optimisation, so
// that the linker has inline functions of both kinds to choose from.
#include "stream_zero_unit.hpp"

namespace {

std::vector<millpond_stream> streams_of_buffers(const millpond::allocator& owner) {
  const int value = 7;
  millpond::buffer restreamed(1, simulated_stream(), owner);
  restreamed.set_stream(nullptr);
  return {millpond::stream_view(),
          millpond::buffer().stream(),
          millpond::vector<int>().stream(),
          millpond::buffer(1, 0, owner).stream(),
          millpond::vector<int>(1, nullptr, owner).stream(),
          millpond::scalar<int>(0, owner).stream(),
          millpond::upload(&value, 1, 0, owner).stream(),
          restreamed.stream()};
}

void allocate_and_free(millpond_allocator* handle) {
  const millpond::allocator owner(handle);
  owner.deallocate(owner.allocate(1, 0), 0);
  millpond::make_device_unique<int>(0, owner);

  void* block = nullptr;
  const auto free_by_pointer = &millpond_free;
  CHECK_OK(millpond_allocate(handle, 1, 0, 0, &block));
  CHECK_OK(millpond_declare_use(handle, block, 0));
  CHECK_OK(free_by_pointer(handle, block, 0));
}

}  // namespace

const unit UNIT = {streams_of_buffers,
                   allocate_and_free,
                   {sizeof(millpond::allocator), sizeof(millpond::buffer),
                    sizeof(millpond::scalar<int>), sizeof(millpond::device_deleter)}};
