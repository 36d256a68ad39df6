#include "api/access.h"
#include "settings/answer_settings.h"
#include "settings/compute_settings.h"
#include "system/status_line.h"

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

ModelSource quantized(ModelSource source, QuantizeChoice choice) {
  using enum Quantization;
  constexpr std::array kFormats{kNone, kFp8, kInt4, kNf4};
  if (choice != QuantizeChoice::kAuto)
    source.set_quantization(kFormats.at(static_cast<std::size_t>(choice) - 1));
  return source;
}

}  // namespace

struct Generator::State {
  State(const Model& model, const ComputeSettings& compute, const BatchLimits& limits,
        const GeneratorSettings& settings)
      : tokenizer(Access::state(model).tokenizer),
        defaults(checked_sampling_defaults(tokenizer, kDefaultTemperature,
                                           settings.ignore_generation_config)),
        engine(compute.open_for_generation(),
               quantized(Access::state(model).source, settings.quantize), tokenizer.vocab(),
               limits) {}

  kiln::Tokenizer tokenizer;
  SamplingDefaults defaults;
  BatchGenerator engine;
};

Generator::Generator(const Model& model, const GeneratorSettings& settings) {
  BatchLimits limits{settings.batch, settings.cache_mib};
  check_ranges(table_of(limits));
  state_ = std::make_unique<State>(model, ComputeSettings{settings.device, settings.precision},
                                   limits, settings);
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
  StatusLine status;
  complete_all(state_->engine, state_->tokenizer, requests,
               [&](std::size_t i, const CompletionPart& whole) {
                 answers.push_back(answer_of(whole));
                 status.update(fmt::format("answering: {} of {}", i + 1, requests.size()));
               });
  return answers;
}

}  // namespace kiln::lm
