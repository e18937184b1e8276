// The two builds of stream_zero_unit.cpp.
#pragma once

#include <millpond/buffer.hpp>

#include "fixtures.hpp"

struct unit {
  std::vector<millpond_stream> (*streams_of_buffers)(const millpond::allocator&);
  void (*allocate_and_free)(millpond_allocator*);
  std::vector<std::size_t> class_sizes;
};

extern const unit legacy_unit, per_thread_unit;
