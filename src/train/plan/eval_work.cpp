#include "train/plan/eval_work.h"

#include <algorithm>

#include "data/example_loader.h"
#include "infer/evaluate.h"
#include "infer/generate.h"
#include "infer/hellaswag.h"
#include "infer/sampling_defaults.h"
#include "system/progress_counter.h"
#include "train/plan/run_task.h"
#include "train/task/rollouts.h"

namespace kiln {
namespace {

/// The opening of the validation text, or all of its first example that comes before the answer.
std::vector<int32_t> sample_prompt(const Dataset& data) {
  constexpr int64_t kPromptTokens = 8;
  if (!data.examples) {
    const TokenStream& text = data.validates() ? data.validation : data.train;
    std::vector<int32_t> prompt(std::min(kPromptTokens, text.size()));
    text.read(0, prompt);
    return prompt;
  }
  const Examples& examples = data.validates() ? data.examples->validation : data.examples->train;
  const std::span<const int32_t> ids = examples.ids_of(0);
  const int64_t answer = std::ssize(examples.prompt_of(0));
  return {ids.begin(),
          ids.begin() + (answer > 1 ? answer : std::min(kPromptTokens, std::ssize(ids) - 1))};
}

/// What the data has after `sample_prompt`, if that is a whole question.
std::string expected_answer(const Dataset& data) {
  if (!data.examples) return "";
  const Examples& examples = data.validates() ? data.examples->validation : data.examples->train;
  if (!examples.problems.empty()) return examples.problems[0].answer.value_or("");
  const std::size_t start = examples.prompt_of(0).size();
  if (start <= 1 || (!examples.is_desirable.empty() && examples.is_desirable[0] == 0)) return "";
  const std::span<const uint8_t> scored = examples.scored_of(0).subspan(start);
  const auto length = static_cast<std::size_t>(std::ranges::find(scored, 0) - scored.begin());
  return repaired_utf8(data.tokenizer.decode(examples.ids_of(0).subspan(start, length)));
}

}  // namespace

TextSample write_sample(const RunPlan& plan, Executor& executor, const Weights& weights) {
  const Dataset& data = plan.data;
  const Tokenizer& tokenizer = data.tokenizer;
  const SamplerSettings sampler = SamplingDefaults(tokenizer, 0.7F).resolve({});
  const std::vector<int32_t> prompt = sample_prompt(data);
  const Generation generation =
      generate(executor, weights, prompt,
               {.max_tokens = plan.sample_tokens,
                .window = data.seq,
                .vocab = std::min(tokenizer.vocab(), weights.config().vocab),
                .sampling = sampler.sampling,
                .draws = seeded_draws(plan.settings.seed),
                .stop = data.examples ? tokenizer.stop_tokens() : std::vector<int32_t>(),
                .min_p = sampler.min_p,
                .repetition_penalty = sampler.repetition_penalty},
               [](int64_t, auto) { note_progress(); });
  if (executor.dry()) return {};
  TextDecoder decoder(tokenizer);
  TextSample result{decoder.push(prompt)};
  result.text = result.prompt + decoder.push(generation.samples[0]);
  result.text += decoder.finish();
  result.expected = expected_answer(data);
  return result;
}

EvalWork eval_work(const RunPlan& plan, const StepSettings& sizes) {
  return [&plan, sizes](Executor& executor, const Weights& weights) {
    const Dataset& data = plan.data;
    const RecordKind kind = plan.settings.examples.kind;
    if (data.examples && kind != RecordKind::kExamples) {
      // A task scores whole micro-batches, even if nothing validates.
      const Packing some(data.examples->train, sizes.seq, 0, 0);
      std::ignore = losses_of(executor, weights, packed_batch(some, 0, sizes.batch, sizes.seq));
      if (kind == RecordKind::kProblems)
        std::ignore = Rollouts(task_context(plan, sizes, executor, weights), *data.examples,
                               plan.settings.grpo)
                          .sample(data.examples->train, {}, 1);
    } else if (data.validates()) {
      std::ignore = data.examples ? evaluate(executor, weights, data.examples->validation,
                                             sizes.batch, sizes.seq, plan.group)
                                  : evaluate(executor, weights, data.validation, sizes.batch,
                                             sizes.seq, plan.group, data.document_mask);
    }
    if (data.scored) {
      std::ignore = Rollouts(task_context(plan, sizes, executor, weights), data.scored->sets,
                             data.scored->settings)
                        .sample(data.scored->sets.validation, {}, 0);
    }
    std::ignore = score_hellaswag(executor, weights, data.hellaswag, plan.group);
    if (plan.sample_tokens > 0) std::ignore = write_sample(plan, executor, weights);
  };
}

int64_t device_bytes(const RunPlan& plan, const StepSettings& sizes) {
  return training_bytes(plan.compute, plan.model.config(), sizes, eval_work(plan, sizes));
}

}  // namespace kiln
