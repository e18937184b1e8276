// A C++ program that knows only the installed headers.
#include <millpond/buffer.hpp>

#include <vector>

static_assert(__cplusplus / 100 == 2000 + EXPECTED_STANDARD);

int main() {
  const auto owner = millpond::allocator::create("driver=sim");
  const std::vector<int> numbers{1, 2, 3};
  auto uploaded = millpond::upload(numbers.data(), numbers.size(), nullptr, owner);
  uploaded.reserve(1000);
  return millpond::download(uploaded) == numbers && owner.stats().live_blocks == 1 ? 0 : 1;
}
