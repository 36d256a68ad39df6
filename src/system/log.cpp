#include "system/log.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>

#include "kiln/error.h"
#include "system/terminal.h"

namespace kiln {
namespace {

std::atomic<bool> uses_stderr;

/// A listener may call the library, which may log in turn.
struct Destination {
  std::recursive_mutex mutex;
  std::function<void(std::string_view)> take;
};

Destination& destination() {
  static Destination only;
  return only;
}

/// Messages quote data, and a log may be shown on a terminal later, so all of it is escaped.
void write_over_transient(const std::string& text) {
  std::fputs(((log_is_terminal() ? "\r\x1b[K" : "") + with_controls_escaped(text)).c_str(), stderr);
}

}  // namespace

void log_to_stderr() { uses_stderr = true; }

void log_to(std::function<void(std::string_view)> listener) {
  const std::scoped_lock lock(destination().mutex);
  destination().take = std::move(listener);
}

bool log_is_terminal() {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  return uses_stderr && terminal;
}

void silence_log() { uses_stderr = false; }

void log_error(const std::string& reason) { write_over_transient("kiln: " + reason + "\n"); }

void log_transient(const std::string& text) {
  if (uses_stderr) write_over_transient(text);
}

int status_for(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
}

void throw_for(int status, const std::string& reason) {
  if (status == kBadInput) throw InputError(reason);
  throw Error(reason);
}

void log_line(const std::string& text) {
  log_transient(text + "\n");
  const std::scoped_lock lock(destination().mutex);
  try {
    if (destination().take) destination().take(text);
  } catch (...) {  // NOLINT(bugprone-empty-catch): lines come from threads that cannot pass it on.
  }
}

void notice_once(const std::string& text) {
  static std::set<std::string> printed;
  const std::scoped_lock lock(destination().mutex);
  // A notice that nobody got is given again, once somebody listens.
  if ((uses_stderr || destination().take) && printed.insert(text).second) log_line("kiln: " + text);
}

}  // namespace kiln
