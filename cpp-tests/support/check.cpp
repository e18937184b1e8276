// The harness's main(): runs each case in a child process, under a timeout.
//
//   PROGRAM [--jobs N] [TEXT...]   the cases whose names contain any TEXT; all of them with none
//   PROGRAM --here NAME            one case in this process, for a debugger or a sanitizer
//   PROGRAM --list
#include "check.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

namespace {

constexpr int skipped_code = 77;
constexpr unsigned timeout_seconds = 60;

struct test_case {
  std::string name;
  std::function<void()> body;
};

std::vector<test_case>& cases() {
  static std::vector<test_case> all;
  return all;
}

std::string current_round;

struct child {
  pid_t id;
  std::FILE* output;
  std::chrono::steady_clock::time_point started;
};

[[noreturn]] void leave(int code) {
  if (!current_round.empty()) std::fprintf(stderr, "during: %s\n", current_round.c_str());
  std::fflush(nullptr);
  _exit(code);
}

void run_here(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "uncaught exception: %s\n", error.what());
    leave(1);
  }
}

child start(const std::function<void()>& body) {
  std::fflush(nullptr);
  std::FILE* output = std::tmpfile();
  CHECK(output != nullptr);
  const pid_t id = fork();
  CHECK(id >= 0);
  if (id > 0) return {id, output, std::chrono::steady_clock::now()};
  dup2(fileno(output), STDOUT_FILENO);
  dup2(fileno(output), STDERR_FILENO);
  alarm(timeout_seconds);
  run_here(body);
  std::exit(0);
}

check::outcome finish(const child& ended, int status) {
  check::outcome result{WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), {}};
  std::rewind(ended.output);
  for (int next; (next = std::fgetc(ended.output)) != EOF;) result.output += char(next);
  std::fclose(ended.output);
  if (WIFSIGNALED(status)) {
    const int signal = WTERMSIG(status);
    result.output += signal == SIGALRM ? "timed out\n" : "signal " + std::to_string(signal) + "\n";
  }
  return result;
}

void print_indented(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) std::printf("       %s\n", line.c_str());
}

int run_all(const std::vector<test_case>& chosen, std::size_t jobs) {
  std::map<pid_t, std::pair<const test_case*, child>> running;
  std::map<std::string, int> totals;
  for (auto next = chosen.begin(); next != chosen.end() || !running.empty();) {
    if (next != chosen.end() && running.size() < jobs) {
      const child started = start(next->body);
      running.insert({started.id, {&*next++, started}});
      continue;
    }
    int status = 0;
    const auto ended = running.extract(wait(&status));
    CHECK(!ended.empty());
    const auto& [test, process] = ended.mapped();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - process.started;
    const auto [code, output] = finish(process, status);
    const char* verdict = code == 0 ? "PASS" : code == skipped_code ? "SKIP" : "FAIL";
    ++totals[verdict];
    std::printf("%s %s (%.1f s)\n", verdict, test->name.c_str(), took.count());
    print_indented(output);
  }
  std::printf("%d passed, %d failed, %d skipped\n", totals["PASS"], totals["FAIL"], totals["SKIP"]);
  return totals["FAIL"] == 0 ? 0 : 1;
}

}  // namespace

void check::fail(const char* file, int line, const std::string& message) {
  std::fprintf(stderr, "%s:%d: %s\n", file, line, message.c_str());
  leave(1);
}

void check::during(const std::string& round) { current_round = round; }

void check::skip(const std::string& reason) {
  std::printf("%s\n", reason.c_str());
  leave(skipped_code);
}

check::outcome check::in_child(const std::function<void()>& body) {
  const child started = start(body);
  int status = 0;
  CHECK_EQ(waitpid(started.id, &status, 0), started.id);
  outcome result = finish(started, status);
  if (result.exit_code == skipped_code) skip(result.output.substr(0, result.output.size() - 1));
  return result;
}

bool check::add(const char* name, void (*body)()) {
  cases().push_back({name, body});
  return true;
}

bool check::add(const char* name, void (*body)(const std::string&),
                std::initializer_list<const char*> variants) {
  for (const std::string variant : variants) {
    cases().push_back({name + ("/" + variant), [=] { body(variant); }});
  }
  return true;
}

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::vector<std::string> words(arguments + 1, arguments + count);
  if (words.size() == 1 && words[0] == "--list") {
    for (const auto& test : cases()) std::puts(test.name.c_str());
    return 0;
  }
  const bool here = words.size() == 2 && words[0] == "--here";
  std::size_t jobs = 1;
  if (words.size() >= 2 && words[0] == "--jobs") {
    jobs = std::size_t(std::max(1, std::atoi(words[1].c_str())));
    words.erase(words.begin(), words.begin() + 2);
  }
  std::vector<test_case> chosen;
  for (const auto& test : cases()) {
    const auto selects = [&](const std::string& word) { return check::contains(test.name, word); };
    const bool selected = words.empty() || std::any_of(words.begin(), words.end(), selects);
    if (here ? test.name == words[1] : selected) chosen.push_back(test);
  }
  if (chosen.empty()) {
    std::fprintf(stderr, "%s: no case has that name; --list shows them\n", arguments[0]);
    return 2;
  }
  if (!here) return run_all(chosen, jobs);
  run_here(chosen.front().body);
}
