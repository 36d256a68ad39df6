#include "cli/stop_signals.h"

#include <unistd.h>

#include <atomic>

#include "system/partial_output.h"

namespace kiln::cli {
namespace {

std::atomic<int> first_signal;
std::atomic<bool> was_interrupted;

[[noreturn]] void end_by_signal(int number) {
  constexpr int kSignalled = 128;
  discard_partial_outputs();
  std::signal(number, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(number);
  _exit(kSignalled + number);  // A container's first process is immune to the default action.
}

void note_signal(int number) {
  if (number == SIGINT && was_interrupted.exchange(true)) end_by_signal(number);
  int none = 0;
  first_signal.compare_exchange_strong(none, number);
}

struct sigaction action_of(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return action;
}

void set_handler(int number, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

}  // namespace

void clean_up_on_signals() {
  // Job schedulers send the last three when a time limit is near.
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGQUIT, SIGXCPU, SIGUSR1, SIGUSR2}) {
    if (action_of(number).sa_handler == SIG_DFL) set_handler(number, end_by_signal);
  }
}

StopSignals::StopSignals() {
  first_signal = 0;
  was_interrupted = false;
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    before_[number] = action_of(number);
    // Under nohup, SIGHUP is ignored, and it must stay so.
    if (number != SIGHUP || before_[number].sa_handler != SIG_IGN) set_handler(number, note_signal);
  }
}

StopSignals::~StopSignals() {
  for (const auto& [number, action] : before_) sigaction(number, &action, nullptr);
}

int StopSignals::received() { return first_signal; }

}  // namespace kiln::cli
