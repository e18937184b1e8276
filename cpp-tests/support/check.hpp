// The test harness: named cases, and checks that say what they saw.
//
// Each case runs in a process of its own, because many of them reset, fault or fill the device, or
// configure the process's default allocators. check.cpp has main().
#pragma once

#include <millpond.h>

#include <functional>
#include <initializer_list>
#include <sstream>
#include <string>

namespace check {

/// Prints the message and ends the process at once. Any thread may call it.
[[noreturn]] void fail(const char* file, int line, const std::string& message);

/// Names the round of a loop that is about to run, for the message of a failure.
void during(const std::string& round);

/// Ends the case as skipped.
[[noreturn]] void skip(const std::string& reason);

/// How a child process ended.
struct outcome {
  int exit_code;       ///< 128 plus the signal, if one killed it.
  std::string output;  ///< Standard output and standard error together.
};

/// Runs `body` in a forked child, which then exits as if main() had returned. If the child skips,
/// so does the case.
outcome in_child(const std::function<void()>& body);

bool add(const char* name, void (*body)());
bool add(const char* name, void (*body)(const std::string&),
         std::initializer_list<const char*> variants);

template <class Left, class Right, class Relation>
void compare(const Left& left, const Right& right, Relation holds, const char* text,
             const char* file, int line) {
  if (holds(left, right)) return;
  std::ostringstream message;
  message << text << " is false: left is " << left << ", right is " << right;
  fail(file, line, message.str());
}

inline void succeeded(millpond_status status, const char* text, const char* file, int line) {
  if (status != MILLPOND_OK) fail(file, line, std::string(text) + ": " + millpond_last_error());
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

template <class Error, class Body>
Error thrown(Body body, const char* text, const char* file, int line) {
  try {
    body();
  } catch (const Error& error) {
    return error;
  }
  fail(file, line, std::string(text) + " threw nothing");
}

}  // namespace check

/// Defines a case.
#define TEST(name)                                                           \
  static void name();                                                        \
  [[maybe_unused]] static const bool name##_added = check::add(#name, name); \
  static void name()

/// Defines one case for each of the strings, which the body receives as `variant`.
#define TEST_EACH(name, ...)                                                                \
  static void name(const std::string& variant);                                             \
  [[maybe_unused]] static const bool name##_added = check::add(#name, name, {__VA_ARGS__}); \
  static void name(const std::string& variant)

#define FAIL(message) check::fail(__FILE__, __LINE__, message)
#define CHECK(...) ((__VA_ARGS__) ? void() : FAIL(#__VA_ARGS__ " is false"))
#define CHECK_THAT_(left, right, relation, text) \
  check::compare(left, right, relation, text, __FILE__, __LINE__)
#define CHECK_EQ(left, right) CHECK_THAT_(left, right, std::equal_to<>(), #left " == " #right)
#define CHECK_NE(left, right) CHECK_THAT_(left, right, std::not_equal_to<>(), #left " != " #right)
#define CHECK_LE(left, right) CHECK_THAT_(left, right, std::less_equal<>(), #left " <= " #right)
#define CHECK_CONTAINS(text, part) CHECK_THAT_(text, part, check::contains, #text " has " #part)
#define CHECK_OK(...) check::succeeded((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

/// Checks that the expression throws an `Error`, and gives a copy of it.
#define CHECK_THROWS(Error, ...) \
  check::thrown<Error>([&] { (void)(__VA_ARGS__); }, #__VA_ARGS__, __FILE__, __LINE__)
