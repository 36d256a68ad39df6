#include "train/task/distill.h"
#include "core/host_tensor.h"
#include "infer/evaluate.h"

namespace kiln {
namespace {

class Distillation final : public Objective {
 public:
  Distillation(InferenceWeights source, DivergenceForm form)
      : source_(std::move(source)), form_(form) {}

  [[nodiscard]] bool shares_prefixes() const override { return true; }

  [[nodiscard]] std::shared_ptr<const Objective> loaded(const Executor& executor) const override {
    auto copy = std::make_shared<Distillation>(source_, form_);
    copy->teacher_ = std::make_unique<Weights>(source_.load(executor));
    return copy;
  }

  void weigh(const Batch& batch) const override {
    if (const int32_t largest = std::ranges::max(elements<int32_t>(batch.tokens));
        largest >= source_.config().vocab)
      reject("the data has the token {}, which --teacher lacks", largest);
    mean_->weigh(batch);
  }

  [[nodiscard]] Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                const Tensor& hidden, const Tensor& losses,
                                const Pass& pass) const override {
    return divergence_backward(executor, w, batch, hidden, losses, pass, teaching(executor, batch));
  }

  [[nodiscard]] Tensor losses(Executor& executor, const Weights& w,
                              const Batch& batch) const override {
    Tensor losses = executor.allocate(batch.targets.shape(), DType::kF32);
    const Tensor hidden = hidden_states(executor, w, batch);
    divergence_losses(executor, w, batch, hidden, losses, teaching(executor, batch));
    return losses;
  }

  [[nodiscard]] StepScore score(const Batch& batch, const Tensor& losses) const override {
    return mean_->score(batch, losses);
  }

 private:
  [[nodiscard]] Teaching teaching(Executor& executor, const Batch& batch) const {
    return {*teacher_, hidden_states(executor, *teacher_, batch), form_};
  }

  InferenceWeights source_;
  DivergenceForm form_;
  std::unique_ptr<Weights> teacher_;
  std::shared_ptr<const Objective> mean_ = mean_cross_entropy();
};

class OwnAnswers final : public Task {
 public:
  OwnAnswers(const TaskContext& context, const ExampleSets& sets, const GrpoSettings& settings,
             const Objective& objective)
      : context_(context), sets_(sets), rollouts_(context, sets, settings), objective_(objective) {}

  Batch batch(int64_t step) override {
    step_ = step;
    own_ = rollouts_.sample(sets_.train, rollouts_.own_draws(step), 1);
    return {};
  }

  Batch joined(Batch /*own*/) override {
    const std::vector<Rollout> answers = rollouts_.gathered(std::move(own_));
    set_metrics(step_, length_metrics(answers));
    Batch batch = rollouts_.packed(answers, std::vector(answers.size(), 1.0));
    batch.loss_weights = {};
    return batch;
  }

  StepScore validate() override {
    Examples answered{sets_.validation.tokenizer};
    for (const Rollout& answer : rollouts_.sample_validation(1)) {
      const std::span<const int32_t> prompt = sets_.validation.prompt_of(answer.problem);
      std::vector<int32_t> ids(prompt.begin(), prompt.end());
      ids.insert(ids.end(), answer.ids.begin(), answer.ids.end());
      std::vector<uint8_t> scored(prompt.size());
      scored.resize(ids.size(), 1);
      answered.add(ids, scored, context_.seq);
    }
    return {evaluate(context_.executor, context_.weights, answered, context_.batch, context_.seq,
                     context_.group, std::bind_front(&Objective::losses, &objective_))
                .loss};
  }

 private:
  TaskContext context_;
  const ExampleSets& sets_;
  Rollouts rollouts_;
  const Objective& objective_;
  int64_t step_ = 0;
  std::vector<Rollout> own_;
};

}  // namespace

void check_teacher(const ModelSource& teacher, const Config& student, const Tokenizer& tokenizer,
                   int64_t seq) {
  const Config& config = teacher.config();
  if (teacher.is_fresh()) reject("--teacher has no trained weights");
  if (seq > config.context)
    reject("--teacher has a context of {} tokens, and a row has {}; lower --seq", config.context,
           seq);
  const std::optional<Tokenizer> own = teacher.tokenizer();
  if (!own || !own->has_token_bytes() || !tokenizer.has_token_bytes()) {
    if (config.vocab != student.vocab)
      reject("--teacher has {} tokens and --model {}; they must have one tokenizer", config.vocab,
             student.vocab);
    return;
  }
  const std::vector<std::string>& tokens = tokenizer.vocabulary().token_bytes;
  const auto differs = std::ranges::mismatch(tokens, own->vocabulary().token_bytes).in1;
  if (const int64_t id = std::min(differs - tokens.begin(), config.vocab); id < std::ssize(tokens))
    reject("--teacher lacks the student's token {}, {}; they must have one tokenizer", id,
           excerpt(ParsedJson(repaired_utf8(tokens[id]))));
}

std::shared_ptr<const Objective> distillation_objective(InferenceWeights teacher,
                                                        DivergenceForm form) {
  return std::make_shared<Distillation>(std::move(teacher), form);
}

std::unique_ptr<Task> own_answers_task(const TaskContext& context, const ExampleSets& sets,
                                       const GrpoSettings& settings, const Objective& objective) {
  return std::make_unique<OwnAnswers>(context, sets, settings, objective);
}

}  // namespace kiln
