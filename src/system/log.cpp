#include "system/log.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>

#include "kiln/error.h"

namespace kiln {
namespace {

std::atomic<bool> is_silent;

void write_over_transient(const std::string& text) {
  std::fputs(((stderr_is_terminal() ? "\r\x1b[K" : "") + text).c_str(), stderr);
}

}  // namespace

bool stderr_is_terminal() {
  static const bool terminal = isatty(STDERR_FILENO) != 0;
  return terminal;
}

void silence_log() { is_silent = true; }

void log_error(const std::string& reason) { write_over_transient("kiln: " + reason + "\n"); }

void log_transient(const std::string& text) {
  if (!is_silent) write_over_transient(text);
}

int status_for(const std::exception& error) {
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailed;
}

void throw_for(int status, const std::string& reason) {
  if (status == kBadInput) throw InputError(reason);
  throw Error(reason);
}

void log_line(const std::string& text) { log_transient(text + "\n"); }

void notice_once(const std::string& text) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::scoped_lock lock(mutex);
  if (printed.insert(text).second) log_line("kiln: " + text);
}

std::string format_bytes(std::int64_t bytes) {
  const double mib = static_cast<double>(bytes) / (1 << 20);
  if (mib >= 1024) return fmt::format("{:.2f} GiB", mib / 1024);
  if (mib >= 1) return fmt::format("{:.0f} MiB", mib);
  return fmt::format("{} bytes", bytes);
}

}  // namespace kiln
