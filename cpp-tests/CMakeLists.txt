# The tests of the adaptors, the GPU tests, the examples and the benchmark.
# .ci/build-cpp configures this, and says where the pinned toolkits and clients are.
cmake_minimum_required(VERSION 3.25)
project(millpond_tests LANGUAGES C CXX CUDA)

find_package(millpond REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
set(CMAKE_INSTALL_RPATH $ORIGIN)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Werror;-Werror=all-warnings>")
include_directories(.)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON) # Warnings in Millpond's headers must not be hidden.
link_libraries(millpond::millpond Threads::Threads)

add_library(check OBJECT support/check.cpp)

# The runtime alone. CMake's own target would bring the toolkit's CCCL, which can hide RMM's.
add_library(cudart INTERFACE)
target_include_directories(cudart SYSTEM INTERFACE ${CUDA13}/include)
target_link_libraries(cudart INTERFACE ${CUDA13}/lib/libcudart.so ${CMAKE_DL_LIBS})

# One version of RMM with its own CCCL, as the target rmm-VERSION.
function(add_rmm version root)
  set(include ${root}/librmm/include)
  file(GLOB libraries ${root}/librmm/lib64/librmm.so ${root}/rapids_logger/lib64/*.so)
  file(GLOB optional_includes ${root}/rapids_logger/include ${include}/rapids/libcudacxx)
  add_library(rmm-${version} INTERFACE)
  target_include_directories(rmm-${version} SYSTEM INTERFACE ${include} ${optional_includes})
  # As a system folder, this would come after nvcc's own <nv/target>.
  target_include_directories(rmm-${version} INTERFACE ${include}/rapids)
  # Without NDEBUG, RMM's containers assert that there is a GPU.
  target_compile_definitions(rmm-${version} INTERFACE
    NDEBUG FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
  target_link_libraries(rmm-${version} INTERFACE ${libraries} cudart)
  set_target_properties(rmm-${version} PROPERTIES LIBRARY_FILES "${libraries}")
endfunction()
add_rmm(26.10 ${RMM_26_10})

# A target that builds programs, and a component that installs them in one folder with their
# libraries, so that the folder runs on a machine that has only the driver.
function(add_portable_folder name)
  add_custom_target(${name})
  add_dependencies(${name} ${ARGN})
  get_target_property(rmm_libraries rmm-26.10 LIBRARY_FILES)
  install(TARGETS ${ARGN} DESTINATION . COMPONENT ${name})
  install(IMPORTED_RUNTIME_ARTIFACTS millpond::millpond DESTINATION . COMPONENT ${name})
  install(FILES ${rmm_libraries} ${CUDA13}/lib/libcudart.so.13 DESTINATION . COMPONENT ${name})
  install(PROGRAMS run DESTINATION . COMPONENT ${name})
endfunction()

if(DEFINED CUDA12)
  add_subdirectory(clients)
endif()
add_subdirectory(gpu)
add_subdirectory(bench)
