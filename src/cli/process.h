#pragma once

// How the process starts as a rank, and how it ends.

#include <exception>

#include "distributed/process_group.h"

namespace kiln::cli {

/// A run that a signal stopped exits with 128 plus the signal's number, as shells report it.
[[nodiscard]] int exit_status_of(const std::exception& error);
/// Throws if stdout did not take all that was printed.
void flush_results();

/// Joins the process group and runs `body`. If that throws, all ranks exit with the same status.
void run_as_rank(const distributed::Launch& launch,
                 const std::function<void(const distributed::ProcessGroup&)>& body);

}  // namespace kiln::cli
