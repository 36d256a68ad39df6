#pragma once

// How the process starts as a rank, and how it ends.

#include <exception>

#include "distributed/process_group.h"

namespace kiln::cli {

[[nodiscard]] int exit_status_of(const std::exception& error);
/// Throws if stdout did not take all that was printed.
void flush_results();

/// Meets the other ranks and runs `body`. If that throws, they all end with its status.
void run_as_rank(const distributed::Launch& launch,
                 const std::function<void(const distributed::ProcessGroup&)>& body);

}  // namespace kiln::cli
