#include "api/access.h"
#include "settings/answer_settings.h"
#include "settings/compute_settings.h"

namespace kiln::lm {
namespace {

Answer answer_of(const CompletionPart& whole) {
  std::ignore = finish_reason(whole.finish);  // This throws if the model has failed.
  Answer answer{whole.text};
  for (const ScoredToken& token : whole.tokens) answer.tokens.push_back(token.id);
  if (whole.finish == Finish::kLength) answer.finish = FinishReason::kLength;
  if (whole.finish == Finish::kCancelled) answer.finish = FinishReason::kCancelled;
  return answer;
}

}  // namespace

struct Generator::State {
  State(const Model& model, const ComputeSettings& compute, const BatchLimits& limits,
        bool ignore_generation_config)
      : tokenizer(Access::state(model).tokenizer),
        defaults(
            checked_sampling_defaults(tokenizer, kDefaultTemperature, ignore_generation_config)),
        engine(compute.open_for_generation(), Access::state(model).source, tokenizer.vocab(),
               limits) {}

  kiln::Tokenizer tokenizer;
  SamplingDefaults defaults;
  BatchGenerator engine;
};

Generator::Generator(const Model& model, const GeneratorSettings& settings) {
  BatchLimits limits{settings.batch, settings.cache_mib};
  check_ranges(table_of(limits));
  state_ = std::make_unique<State>(model, ComputeSettings{settings.device, settings.precision},
                                   limits, settings.ignore_generation_config);
}
Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

int64_t Generator::context_length() const { return state_->engine.context(); }

Answer Generator::generate(const Prompt& prompt, const AnswerSettings& settings,
                           const TextCallback& on_text) {
  return answer_of(complete(state_->engine, state_->tokenizer,
                            request_for(prompt, settings, state_->defaults), on_text));
}

std::vector<Answer> Generator::generate_all(const std::vector<Prompt>& prompts,
                                            const AnswerSettings& settings) {
  std::vector<CompletionRequest> requests;
  for (const Prompt& prompt : prompts)
    state_->engine.check(requests.emplace_back(
        request_for(prompt, settings, state_->defaults, std::ssize(requests))));
  std::vector<Answer> answers;
  complete_all(
      state_->engine, state_->tokenizer, requests,
      [&](std::size_t, const CompletionPart& whole) { answers.push_back(answer_of(whole)); });
  return answers;
}

}  // namespace kiln::lm
