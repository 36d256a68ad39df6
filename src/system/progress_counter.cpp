#include "system/progress_counter.h"

#include <atomic>

namespace kiln {
namespace {

std::atomic<std::int64_t> count;

}  // namespace

void note_progress() { ++count; }

std::int64_t progress_count() { return count; }

}  // namespace kiln
