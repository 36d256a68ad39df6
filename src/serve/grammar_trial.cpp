#include "serve/grammar_trial.h"
#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include <fstream>
#include <iostream>
#include <semaphore>
#include "core/check.h"
#include "infer/grammar.h"
#include "serve/http_error.h"

namespace kiln::serve {
namespace {

constexpr rlim_t kTrialSeconds = 2;
constexpr rlim_t kTrialMib = 512;

/// Returns the status that `waitpid` gives, or nothing if the process could not start.
std::optional<int> trial_status(const std::string& input) {
  const int file = memfd_create("grammar", MFD_CLOEXEC);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, file, STDIN_FILENO);
  const std::array<const char*, 3> words{"kiln", kGrammarTrialWord, nullptr};
  pid_t child = 0;
  const bool has_started = pwrite(file, input.data(), input.size(), 0) == std::ssize(input) &&
                           posix_spawn(&child, "/proc/self/exe", &actions, nullptr,
                                       const_cast<char**>(words.data()), environ) == 0;
  posix_spawn_file_actions_destroy(&actions);
  close(file);
  int status = 0;
  if (!has_started || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) != child) return std::nullopt;
  return status;
}

void limit(int resource, rlim_t most) {
  const rlimit both{most, most};
  setrlimit(resource, &both);  // It fails only if the limit is lower already.
}

}  // namespace

void try_grammar_in_process(const std::string& structural_tag) {
  static std::counting_semaphore<> turns(4);
  if (!turns.try_acquire_for(std::chrono::seconds(10)))
    throw HttpError(Status::kUnavailable, "too many new schemas are waiting");
  const std::optional<int> status = trial_status(structural_tag);
  turns.release();
  if (!status)
    throw HttpError(Status::kUnavailable, "no process could be started to try the schema");
  if (*status != 0)
    reject("the schema is too complex: compiling it takes more than {} s or {} MiB", kTrialSeconds,
           kTrialMib);
}

void run_grammar_trial() {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  limit(RLIMIT_AS, pages * sysconf(_SC_PAGESIZE) + (kTrialMib << 20U));
  limit(RLIMIT_CPU, kTrialSeconds);
  limit(RLIMIT_CORE, 0);
  std::string structural_tag;
  std::getline(std::cin, structural_tag);
  const Tokenizer bytes = Tokenizer::bytes();
  try {
    std::ignore = GrammarCompiler(bytes, bytes.stop_tokens()).compile({structural_tag});
  } catch (const InputError&) {
    return;  // The server will find this fault as quickly, and tell the client.
  }
}

}  // namespace kiln::serve
