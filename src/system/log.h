#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>

namespace kiln {

// Exit statuses.
inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;

/// Returns the exit status that an exception ends the program with.
[[nodiscard]] int status_for(const std::exception& error);
/// Throws the exception that has this exit status, for an error that another process reported.
[[noreturn]] void throw_for(int status, const std::string& reason);

// The log goes nowhere until one of these two is called.
void log_to_stderr();
void log_to(std::function<void(std::string_view line)> listener);

// These never throw: a closed terminal or a full disk must not end a run.

void log_line(const std::string& text);
/// Writes a line that the next one replaces. It is meant for a terminal.
void log_transient(const std::string& text);
[[nodiscard]] bool log_is_terminal();
/// From now on, only errors are written. Every rank but rank 0 calls it.
void silence_log();
/// Writes the reason why the program ends to stderr, even if the log is silenced.
void log_error(const std::string& reason);

/// Prints a notice, unless this process has printed the same one already.
void notice_once(const std::string& text);

}  // namespace kiln
