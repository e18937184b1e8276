# Somebody else's project. .ci/steps/31-consumers copies it out of the checkout, and has it get
# Millpond in each of the three ways. Building it runs the programs.
cmake_minimum_required(VERSION 3.18...3.31)
project(consumer LANGUAGES CXX)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(millpond GIT_REPOSITORY "${GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(millpond)
elseif(SUBDIRECTORY)
  add_subdirectory("${SUBDIRECTORY}" millpond)
else()
  find_package(millpond 0.1 REQUIRED)
endif()

foreach(standard IN LISTS STANDARDS)
  add_library(code_${standard} OBJECT app.cpp)
  set_target_properties(code_${standard} PROPERTIES
    CXX_STANDARD ${standard} CXX_EXTENSIONS OFF NO_SYSTEM_FROM_IMPORTED ON)
  target_compile_definitions(code_${standard} PRIVATE EXPECTED_STANDARD=${standard})
  target_compile_options(code_${standard} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wold-style-cast -Werror)
  target_link_libraries(code_${standard} PRIVATE millpond::millpond_static)

  foreach(library millpond millpond_static)
    set(app app_${standard}_${library})
    add_executable(${app} $<TARGET_OBJECTS:code_${standard}>)
    target_link_libraries(${app} PRIVATE millpond::${library})
    add_custom_command(TARGET ${app} POST_BUILD COMMAND ${app})
  endforeach()
endforeach()
