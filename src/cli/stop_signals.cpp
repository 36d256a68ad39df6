#include "cli/stop_signals.h"

#include <atomic>

namespace kiln::cli {
namespace {

std::atomic<int> first_signal;

void note_signal(int number) {
  int none = 0;
  first_signal.compare_exchange_strong(none, number);
}

}  // namespace

StopSignals::StopSignals() {
  first_signal = 0;
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    sigaction(number, nullptr, &before_[number]);
    // Under nohup, SIGHUP is ignored, and it must stay so.
    if (number == SIGHUP && before_[number].sa_handler == SIG_IGN) continue;
    struct sigaction action{};
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART | (number == SIGINT ? static_cast<int>(SA_RESETHAND) : 0);
    sigaction(number, &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  for (const auto& [number, action] : before_) sigaction(number, &action, nullptr);
}

int StopSignals::received() { return first_signal; }

}  // namespace kiln::cli
