#include "infer/hellaswag.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "core/check.h"
#include "core/host_tensor.h"
#include "infer/evaluate.h"
#include "ops/cross_entropy.h"
#include "system/status_line.h"

namespace kiln {
namespace {

using Questions = std::span<const Question* const>;

/// Each length costs a GPU a plan of cuDNN's, and each padding token costs the CPU time.
int64_t padded_length(const Question& question, const Config& config, bool gpu) {
  std::size_t longest = 0;
  for (const std::vector<int32_t>& ending : question.endings)
    longest = std::max(longest, ending.size());
  const auto length = static_cast<int64_t>(question.context.size() + longest - 1);
  return std::min(config.context, round_up(length, gpu ? 32 : 4));
}

/// A row for each ending, in which only the ending is scored.
void lay_out(Questions questions, const Tensor& tokens, const Tensor& targets) {
  std::fill_n(targets.as<int32_t>(), targets.size(), kNoTarget);
  int64_t first = 0;
  for (const Question* question : questions) {
    for (const std::vector<int32_t>& ending : question->endings) {
      const std::vector<int32_t>& context = question->context;
      std::copy(ending.begin(), ending.end() - 1,
                std::copy(context.begin(), context.end(), tokens.as<int32_t>() + first));
      std::copy(ending.begin(), ending.end(), targets.as<int32_t>() + first + context.size() - 1);
      first += tokens.cols();
    }
  }
}

int64_t count_correct(Questions questions, const Tensor& losses) {
  int64_t correct = 0;
  const auto* row = losses.as<float>();
  for (const Question* question : questions) {
    std::vector<double> means;
    for (const std::vector<int32_t>& ending : question->endings) {
      means.push_back(std::accumulate(row, row + losses.cols(), 0.0) /
                      static_cast<double>(ending.size()));
      if (!std::isfinite(means.back())) fail("the loss of an ending is {}", means.back());
      // Rounding differs from row to row, and must not break the tie between equal endings.
      const auto& all = question->endings;
      means.back() = means[std::find(all.begin(), all.end(), ending) - all.begin()];
      row += losses.cols();
    }
    correct +=
        std::min_element(means.begin(), means.end()) - means.begin() == question->label ? 1 : 0;
  }
  return correct;
}

int64_t correct_in_own_batches(Executor& executor, const Weights& weights,
                               const std::vector<Question>& questions,
                               const distributed::ProcessGroup& group) {
  const bool gpu = executor.backend().info().is_gpu;
  std::map<std::pair<int64_t, int64_t>, std::vector<const Question*>> by_size;
  for (const Question& question : questions)
    by_size[{padded_length(question, weights.config(), gpu), std::ssize(question.endings)}]
        .push_back(&question);

  int64_t correct = 0;
  int64_t dealt = 0;
  int64_t turn = 0;
  StatusLine status;
  for (const auto& [size, alike] : by_size) {
    const auto [length, endings] = size;
    const int64_t at_once =
        std::clamp<int64_t>((gpu ? 4096 : 512) / (endings * length), 1, std::ssize(alike));
    const Tensor tokens = host_tensor({at_once * endings, length}, DType::kI32);
    const Tensor targets = host_tensor(tokens.shape(), DType::kI32);
    if (executor.dry()) {
      std::ignore = losses_of(executor, weights, {tokens, targets});
      continue;
    }
    for (int64_t first = 0; first < std::ssize(alike); first += at_once) {
      const Questions batch =
          Questions(alike).subspan(first, std::min(at_once, std::ssize(alike) - first));
      dealt += std::ssize(batch);
      if (turn++ % group.ranks() != group.rank()) continue;
      lay_out(batch, tokens, targets);
      correct += count_correct(batch, losses_of(executor, weights, {tokens, targets}));
      status.update(fmt::format("scoring: {} of {} questions", dealt, questions.size()));
    }
  }
  return correct;
}

}  // namespace

Score score_hellaswag(Executor& executor, const Weights& weights,
                      const std::vector<Question>& questions,
                      const distributed::ProcessGroup& group) {
  if (executor.dry()) return {correct_in_own_batches(executor, weights, questions, group)};
  int64_t correct = 0;
  group.all_or_throw(
      [&] { correct = correct_in_own_batches(executor, weights, questions, group); });
  return {group.sum(correct), std::ssize(questions)};
}

}  // namespace kiln
