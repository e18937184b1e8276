# Lets add_subdirectory and FetchContent name the repository itself. The project is in ffi/.
cmake_minimum_required(VERSION 3.18...3.31)
project(millpond_repository LANGUAGES C)
add_subdirectory(ffi)
