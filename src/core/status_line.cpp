#include "core/status_line.h"

#include "core/log.h"

namespace kiln {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

}  // namespace

StatusLine::StatusLine() : due_(Clock::now() + (stderr_is_terminal() ? 100ms : 1s)) {}

StatusLine::~StatusLine() {
  if (stderr_is_terminal()) log_transient("");
}

void StatusLine::update(const std::string& text) {
  if (Clock::now() < due_) return;
  due_ = Clock::now() + (stderr_is_terminal() ? 100ms : 5s);
  (stderr_is_terminal() ? log_transient : log_line)(text);
}

}  // namespace kiln
