// The owning types of <millpond/buffer.hpp>, watched by the simulator's checker.
#include <millpond/buffer.hpp>

#include <numeric>
#include <thread>

#include "helpers/fixtures.hpp"

namespace {

std::vector<int> counting(std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 1);
  return numbers;
}

millpond::vector<int> counting_on(millpond::stream_view stream, const millpond::allocator& owner,
                                  std::size_t count = 1000) {
  return millpond::upload(counting(count).data(), count, stream, owner);
}

void kernel_writes(millpond_stream stream, const void* data, std::size_t bytes) {
  CHECK_OK(millpond_sim_write(stream, data, bytes, "a kernel"));
}

/// Takes all of an allocator's 2 MiB, so that memory freed too early is seen to be reused.
void overwrite_everything(const millpond::allocator& owner, millpond_stream stream) {
  const millpond::buffer all(2 * MiB, stream, owner);
  kernel_writes(stream, all.data(), all.size());
}

}  // namespace

static_assert(std::is_nothrow_move_constructible_v<millpond::vector<int>>);
static_assert(std::is_nothrow_move_assignable_v<millpond::scalar<int>>);
static_assert(std::is_nothrow_default_constructible_v<millpond::buffer>);
static_assert(std::is_nothrow_default_constructible_v<millpond::device_unique_ptr<int[]>>);
static_assert(
    !std::is_convertible_v<millpond::pinned_unique_ptr<int>, millpond::device_unique_ptr<int>>);

TEST_EACH(resize_reserve_and_shrink_keep_the_elements, "policy=cache", "policy=async",
          "policy=direct", "memory=pinned") {
  const auto owner = simulated(variant);
  millpond::vector<int> numbers(100, simulated_stream(), owner);
  numbers.write(0, counting(100).data(), 100);
  numbers.reserve(5000);
  CHECK_EQ(numbers.size(), 100u);
  CHECK_EQ(numbers.capacity(), 5000u);
  const int* reserved = numbers.data();
  numbers.resize(5000);
  numbers.resize(60);
  CHECK_EQ(numbers.data(), reserved);
  numbers.shrink_to_fit();
  CHECK_EQ(owner.stats().requested_bytes, 60 * sizeof(int));
  CHECK(millpond::download(numbers) == counting(60));
  numbers.clear();
  numbers.shrink_to_fit();
  CHECK(numbers.data() == nullptr);
  CHECK_EQ(owner.stats().live_blocks, 0u);
  CHECK_EQ(hazards(), "");
}

TEST(growth_of_device_memory_does_not_wait_for_its_stream) {
  const auto owner = simulated();
  millpond::buffer bytes(KiB, busy_stream(), owner);
  kernel_writes(bytes.stream(), bytes.data(), KiB);
  bytes.resize(MiB);
  CHECK_EQ(owner.stats().host_waits, 0u);
  CHECK_EQ(hazards(), "");
}

TEST(the_host_may_read_pinned_memory_as_soon_as_it_has_grown) {
  millpond::buffer bytes(KiB, busy_stream(), simulated("memory=pinned"));
  kernel_writes(bytes.stream(), bytes.data(), KiB);
  bytes.resize(MiB);
  CHECK_OK(millpond_sim_host_read(bytes.data(), KiB, "the host"));
  CHECK_EQ(hazards(), "");
}

TEST(a_failed_growth_changes_nothing) {
  auto numbers = counting_on(simulated_stream(), simulated("limit=4MiB"));
  CHECK_THROWS(millpond::out_of_memory, numbers.resize(4 * MiB));
  const auto overflow = CHECK_THROWS(millpond::out_of_memory, numbers.resize(SIZE_MAX / 4 + 2));
  CHECK_CONTAINS(std::string(overflow.what()), "overflows");
  CHECK(millpond::download(numbers) == counting(1000));
}

TEST(a_count_that_overflows_never_gives_a_small_block) {
  const auto owner = simulated(), pinned = simulated("memory=pinned");
  const std::size_t wraps_to_eight = SIZE_MAX / 8 + 2;
  const double value = 0;
  using millpond::out_of_memory;
  CHECK_THROWS(out_of_memory, millpond::vector<double>(wraps_to_eight, nullptr, owner));
  CHECK_THROWS(out_of_memory,
               millpond::make_device_unique<double[]>(wraps_to_eight, nullptr, owner));
  CHECK_THROWS(out_of_memory,
               millpond::make_pinned_unique<double[]>(wraps_to_eight, nullptr, pinned));
  CHECK_THROWS(out_of_memory, millpond::begin_upload(&value, wraps_to_eight, owner));
}

TEST(alignment_lasts_through_growth_and_copies) {
  struct alignas(4096) page {
    char bytes[4096];
  };
  CHECK_OK(millpond_configure_defaults("driver=sim"));
  const millpond::buffer shifts_the_next_address(256, nullptr);
  millpond::vector<page> pages;
  pages.resize(1);
  const millpond::buffer shifts_it_again(256, nullptr);
  const auto copy = pages;
  CHECK_EQ(reinterpret_cast<std::uintptr_t>(pages.data()) % 4096, 0u);
  CHECK_EQ(reinterpret_cast<std::uintptr_t>(copy.data()) % 4096, 0u);
}

TEST(a_move_hands_over_the_memory_and_leaves_a_usable_buffer) {
  const auto owner = simulated();
  auto source = counting_on(simulated_stream(), owner);
  const int* data = source.data();
  auto target = counting_on(nullptr, owner, 5);
  target = std::move(source);
  CHECK_EQ(target.data(), data);
  CHECK_EQ(owner.stats().live_blocks, 1u);
  CHECK(source.empty() && source.get_allocator() == owner);
  source.resize(3);
  CHECK_EQ(source.stream().get(), target.stream().get());
}

TEST(a_copy_is_deep_and_is_ordered_between_the_originals_kernels) {
  const auto owner = simulated();
  const millpond_stream first = busy_stream(), second = busy_stream();
  auto original = counting_on(first, owner);
  kernel_writes(first, original.data(), original.size_bytes());
  const millpond::vector<int> copy(original, second);
  original.set_element(0, -1);
  millpond::vector<int> assigned;
  assigned = original;
  CHECK(millpond::download(copy) == counting(1000));
  CHECK_EQ(assigned.element(0), -1);
  CHECK_EQ(hazards(), "");
}

TEST(a_new_stream_waits_for_the_old_one_which_may_then_die) {
  const auto owner = simulated("limit=2MiB");
  const millpond_stream first = busy_stream(), second = simulated_stream();
  const captured_messages messages;
  {
    millpond::buffer bytes(MiB, first, owner);
    kernel_writes(first, bytes.data(), MiB);
    bytes.set_stream(second);
    CHECK_OK(millpond_sim_stream_destroy(first));
    kernel_writes(second, bytes.data(), MiB);
  }
  CHECK_EQ(owner.stats().host_waits, 0u);
  overwrite_everything(owner, second);
  CHECK_EQ(hazards() + messages.text, "");
}

TEST(a_declared_use_outlasts_the_buffer) {
  const auto owner = simulated("limit=2MiB");
  const millpond_stream own = simulated_stream(), other = busy_stream();
  {
    const millpond::buffer bytes(MiB, own, owner);
    CHECK_OK(millpond_sim_wait(other, own));
    kernel_writes(other, bytes.data(), MiB);
    bytes.declare_use(other);
  }
  overwrite_everything(owner, own);
  CHECK_EQ(hazards(), "");
}

TEST_EACH(a_buffer_from_another_threads_own_stream_is_freed_behind_its_work, "made there",
          "moved there", "moved on here") {
  const auto owner = simulated("limit=2MiB");
  const millpond_stream own = MILLPOND_STREAM_PER_THREAD;
  millpond::buffer bytes;
  std::thread([&] {
    bytes = millpond::buffer(MiB, variant == "moved there" ? simulated_stream() : own, owner);
    bytes.set_stream(own);
    CHECK_OK(millpond_sim_hold(own));
    kernel_writes(own, bytes.data(), MiB);
  }).join();
  // A later thread, which is likely to be given the first one's pthread_t.
  std::thread([&] {
    if (variant == "moved on here") bytes.set_stream(own);
    bytes = millpond::buffer();
    overwrite_everything(owner, own);
  }).join();
  CHECK_EQ(hazards(), "");
}

TEST(a_buffer_works_on_its_own_device_whichever_is_current) {
  CHECK_OK(millpond_configure_defaults("driver=sim"));
  CHECK_OK(millpond_sim_set_device(1));
  auto numbers = millpond::upload(counting(10).data(), 10, nullptr);
  CHECK_OK(millpond_sim_set_device(0));
  numbers.reserve(MiB);
  const auto copy = numbers;
  CHECK(millpond::download(copy) == counting(10));
  CHECK_EQ(millpond::allocator::default_for(1).stats().live_blocks, 2u);
  CHECK_EQ(millpond::allocator().device(), 0);
  CHECK_EQ(millpond::allocator().stats().allocations, 0u);
  CHECK_EQ(hazards(), "");
}

TEST_EACH(each_call_switches_device_at_most_once, "cache", "async", "direct") {
  const auto owner = simulated("device=1,policy=" + variant);
  CHECK_OK(millpond_sim_set_device(0));
  millpond::vector<int> numbers, copy;
  const std::function<void()> calls[] = {
      [&] { numbers = counting_on(nullptr, owner); },
      [&] { numbers.resize(MiB); },
      [&] { copy = numbers; },
      [&] { copy = numbers; },
      [&] { numbers.set_element(0, 1); },
      [&] { numbers.element(0); },
      [&] { numbers.set_stream(MILLPOND_STREAM_PER_THREAD); },
      [&] { numbers.declare_use(nullptr); },
      [&] { numbers = {}; },
      [&] { copy = {}; },
      [&] { numbers = millpond::vector<int>(1000, MILLPOND_STREAM_PER_THREAD, owner); },
      [&] { numbers.clear(), numbers.shrink_to_fit(); },
      [&] { numbers = millpond::vector<int>(1000, nullptr, owner); },
  };
  for (const auto& call : calls) {
    const auto before = simulated_calls("push_context");
    call();
    CHECK_LE(simulated_calls("push_context"), before + 1);
    CHECK_EQ(simulated_calls("pop_context"), simulated_calls("push_context"));
  }
  CHECK_NE(simulated_calls("push_context"), 0u);
}

TEST(a_buffer_keeps_its_allocator_alive) {
  const captured_messages messages;
  {
    const auto numbers = counting_on(nullptr, simulated());
    const auto single = millpond::make_device_unique<int>(nullptr, simulated());
    CHECK(millpond::download(numbers) == counting(1000));
  }
  CHECK_EQ(messages.text, "");
}

TEST(elements_out_of_range_are_refused) {
  auto numbers = counting_on(nullptr, simulated(), 3);
  int two[2] = {};
  CHECK_THROWS(std::out_of_range, numbers.element(3));
  CHECK_THROWS(std::out_of_range, numbers.write(2, two, 2));
  CHECK_THROWS(std::out_of_range, numbers.read(2, two, SIZE_MAX));
  numbers.read(1, two, 2);
  CHECK(two[0] == 2 && two[1] == 3);
}

TEST(a_scalar_holds_one_value_in_stream_order) {
  auto count = millpond::scalar<long>::of(0, busy_stream(), simulated());
  kernel_writes(count.stream(), count.data(), sizeof(long));
  count.set_value(41);
  const auto copy = count;
  count.set_value(42);
  CHECK_EQ(copy.value(), 41);
  CHECK_EQ(count.value(), 42);
  CHECK_EQ(hazards(), "");
}

TEST_EACH(an_upload_is_ready_for_whichever_stream_takes_it, "cache", "async", "direct") {
  const auto owner = simulated("policy=" + variant);
  auto source = counting(MiB / sizeof(int));
  auto pending = millpond::begin_upload(source.data(), source.size(), owner);
  std::fill(source.begin(), source.end(), 0);
  const auto numbers = pending.take(busy_stream());
  CHECK_OK(millpond_sim_read(numbers.stream(), numbers.data(), MiB, "a kernel"));
  CHECK_EQ(owner.stats().host_waits, 0u);
  millpond::download(source.data(), numbers);
  CHECK(source == counting(source.size()));
  CHECK_EQ(hazards(), "");
  CHECK_CONTAINS(std::string(CHECK_THROWS(millpond::error, pending.take(nullptr)).what()),
                 "already");
}

TEST(an_upload_survives_a_failed_take_and_is_freed_if_never_taken) {
  const auto owner = simulated();
  {
    auto pending = millpond::begin_upload(counting(9).data(), 9, owner);
    const auto never_taken = millpond::begin_upload(counting(9).data(), 9, owner);
    const millpond_stream dead = simulated_stream();
    CHECK_OK(millpond_sim_stream_destroy(dead));
    CHECK_EQ(CHECK_THROWS(millpond::error, pending.take(dead)).driver_error(), 400);
    CHECK(millpond::download(pending.take(nullptr)) == counting(9));
    CHECK(millpond::download(counting_on(nullptr, owner, 0)).empty());
  }
  CHECK_EQ(owner.stats().live_blocks, 0u);
}

TEST_EACH(unique_pointers_have_one_type_under_every_policy, "cache", "async", "direct") {
  CHECK_OK(millpond_configure_defaults(("driver=sim,policy=" + variant).c_str()));
  const millpond_stream stream = simulated_stream(1);
  const auto device = millpond::allocator::default_for(1);
  const auto pinned = millpond::allocator::default_pinned();
  {
    millpond::device_unique_ptr<double[]> array;
    array = millpond::make_device_unique<double[]>(100, stream);
    const millpond::device_unique_ptr<const int> single = millpond::make_device_unique<int>(stream);
    const millpond::pinned_unique_ptr<int[]> host = millpond::make_pinned_unique<int[]>(3, stream);
    host[2] = 1;
    CHECK_EQ(device.stats().requested_bytes, 804u);
    CHECK_EQ(pinned.stats().requested_bytes, 12u);

    // With a deleter that was never told of an allocator.
    const millpond::device_unique_ptr<double[]> rewrapped(array.release());
    const millpond::pinned_unique_ptr<int> also(
        millpond::make_pinned_unique<int>(stream).release());
  }
  CHECK_EQ(device.stats().live_blocks + pinned.stats().live_blocks, 0u);
  CHECK_THROWS(millpond::error, millpond::make_device_unique<int>(stream, pinned));
  CHECK_THROWS(millpond::error, millpond::make_pinned_unique<int>(stream, device));
}

TEST(pinned_memory_that_a_copy_still_reads_is_not_handed_out) {
  const auto pinned = simulated("memory=pinned");
  const millpond_stream stream = busy_stream();
  auto source = millpond::make_pinned_unique<char[]>(KiB, stream, pinned);
  CHECK_OK(millpond_sim_read(stream, source.get(), KiB, "a copy"));
  source.reset();
  source = millpond::make_pinned_unique<char[]>(KiB, stream, pinned);
  CHECK_OK(millpond_sim_host_write(source.get(), KiB, "the next event"));
  CHECK_EQ(hazards(), "");
}
