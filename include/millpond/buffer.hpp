// Types that own memory: buffer, vector<T> and scalar<T>, uploads and downloads, and unique_ptr
// factories. They need C++17 and no CUDA header, and no layout here depends on a macro.
#ifndef MILLPOND_BUFFER_HPP
#define MILLPOND_BUFFER_HPP

#include <millpond/buffer/typed.hpp>
#include <millpond/buffer/unique_ptr.hpp>
#include <millpond/buffer/untyped.hpp>
#include <millpond/buffer/upload.hpp>

#endif  // MILLPOND_BUFFER_HPP
