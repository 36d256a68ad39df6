#include "system/status_line.h"

#include <omp.h>

#include "system/log.h"
#include "system/progress_counter.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

thread_local std::function<void()> cancel_check;

}  // namespace

void set_cancel_check(std::function<void()> check) { cancel_check = std::move(check); }

StatusLine::StatusLine() : due_(Clock::now() + (log_is_terminal() ? 100ms : 1s)) {}

StatusLine::~StatusLine() {
  if (log_is_terminal()) log_transient("");
}

void StatusLine::update(const std::string& text) {
  note_progress();
  // No exception may leave a parallel region.
  if (cancel_check && omp_get_level() == 0) cancel_check();
  if (Clock::now() < due_) return;
  start_interval();
  (log_is_terminal() ? log_transient : log_line)(text);
}

void StatusLine::keep(const std::string& text) {
  start_interval();
  log_line(text);
}

void StatusLine::start_interval() { due_ = Clock::now() + (log_is_terminal() ? 100ms : 5s); }

}  // namespace kiln
