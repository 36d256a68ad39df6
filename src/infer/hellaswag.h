#pragma once

#include "data/hellaswag.h"
#include "distributed/process_group.h"
#include "model/transformer.h"

namespace kiln {

struct Score {
  int64_t correct = 0;
  int64_t questions = 0;

  [[nodiscard]] double accuracy() const {
    return static_cast<double>(correct) / static_cast<double>(questions);
  }
};

/// The model's answer is the ending of the lowest mean loss, and the first of those that tie.
/// Another batch size could round a near tie the other way, so the questions alone decide the
/// batches, and the group's ranks take them in turn. A dry run only takes the memory.
[[nodiscard]] Score score_hellaswag(Executor& executor, const Weights& weights,
                                    const std::vector<Question>& questions,
                                    const distributed::ProcessGroup& group = {});

}  // namespace kiln
