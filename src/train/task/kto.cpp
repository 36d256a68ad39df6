#include "train/task/kto.h"
#include <numeric>
#include "core/host_tensor.h"
#include "data/example_loader.h"

namespace kiln {
namespace {

class KtoObjective final : public Objective {
 public:
  explicit KtoObjective(float beta) : loss_{PreferenceKind::kKto, beta} {}

  [[nodiscard]] bool takes_pairs() const override { return true; }
  [[nodiscard]] bool shares_prefixes() const override { return true; }
  void weigh(const Batch& /*batch*/) const override {}

  [[nodiscard]] Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                const Tensor& hidden, const Tensor& losses,
                                const Pass& pass) const override {
    return pair_loss_backward(executor, w, batch, hidden, losses, pass, loss_);
  }

  [[nodiscard]] StepScore score(const Batch& batch, const Tensor& losses) const override {
    double loss = 0;
    double right = 0;
    double count = 0;
    for (const auto& [tokens, chosen, rejected, reference] : batch.pairs.pairs_in(losses)) {
      const double share = batch.pairs.shares.as<float>()[tokens.first];
      if (share == 0) continue;
      loss += share * loss_.of(chosen, rejected, reference).loss;
      right += static_cast<float>(chosen - rejected) > reference ? 1 : 0;
      ++count;
    }
    return {loss, {{"accuracy", right / count}}};
  }

 private:
  PreferenceLoss loss_;
};

/// Each prompt with the answer to the last other prompt before it. The set goes round in a circle.
Examples mismatched_answers(const Examples& set, int64_t seq) {
  std::vector<int64_t> others(set.size());
  std::iota(others.begin(), others.end(), 0);
  for (int64_t lap = 0; lap < 2 * set.size(); ++lap) {
    const int64_t i = lap % set.size();
    const int64_t before = (i + set.size() - 1) % set.size();
    others[i] =
        std::ranges::equal(set.prompt_of(i), set.prompt_of(before)) ? others[before] : before;
  }
  Examples mismatched{set.tokenizer};
  for (int64_t i = 0; i < set.size(); ++i) {
    const std::size_t skipped = set.prompt_of(others[i]).size();
    std::vector<int32_t> ids(set.prompt_of(i).begin(), set.prompt_of(i).end());
    std::vector<uint8_t> scored(ids.size());
    std::ranges::copy(set.ids_of(others[i]).subspan(skipped), std::back_inserter(ids));
    std::ranges::copy(set.scored_of(others[i]).subspan(skipped), std::back_inserter(scored));
    mismatched.add(ids, scored, seq);
  }
  return mismatched;
}

class KtoTask final : public Task {
 public:
  KtoTask(const TaskContext& context, const ExampleSets& sets, const KtoSettings& settings,
          const ReferenceFor& reference_for)
      : context_(context),
        settings_(settings),
        scorer_(context),
        train_(labelled(sets.train, reference_for)),
        validation_(labelled(sets.validation, reference_for)),
        loader_(sets.train, context.rows(), context.seq, context.seed) {}

  Batch batch(int64_t step) override {
    step_ = step;
    return {};
  }

  /// z takes a forward pass, in which all ranks have a part.
  Batch joined(Batch /*own*/) override {
    const auto [packing, first] = loader_.rows_of(step_);
    const int64_t seq = context_.seq;
    std::vector<int64_t> examples;
    for (int64_t row = 0; row < context_.rows(); ++row)
      std::ranges::copy(packing.examples_in(first + row), std::back_inserter(examples));
    const double z = kl_of(train_, examples);
    set_metrics(step_, {{"kl", z}});
    Batch batch = packed_batch(packing, first, context_.rows(), seq);
    const Shape shape = batch.tokens.shape();
    batch.loss_weights = host_tensor(shape);
    batch.pairs = {batch.sequence_starts, host_tensor(shape), host_tensor(shape),
                   host_tensor(shape)};
    for (int64_t row = 0; row < context_.rows(); ++row) {
      int64_t at = row * seq;
      for (const int64_t i : packing.examples_in(first + row)) {
        const float side = side_of(train_, i);
        batch.pairs.references.as<float>()[at] =
            side * static_cast<float>(train_.references[i] + z);
        batch.pairs.shares.as<float>()[at] = weight_of(side) / static_cast<float>(examples.size());
        for (const uint8_t is_scored : train_.examples.scored_of(i).subspan(1))
          batch.pairs.sides.as<float>()[at++] = is_scored == 1 ? side : 0;
      }
    }
    return batch;
  }

  StepScore validate() override {
    const Labelled& set = validation_;
    std::vector<int64_t> all(set.examples.size());
    std::iota(all.begin(), all.end(), 0);
    const double z = kl_of(set, all);
    const std::vector<float> now = scorer_.log_probabilities(set.examples);
    double loss = 0;
    double right = 0;
    for (const int64_t i : all) {
      const float side = side_of(set, i);
      const double delta = side * (double{now[i]} - set.references[i] - z);
      loss += weight_of(side) *
              PreferenceLoss{PreferenceKind::kKto, settings_.beta}.of(delta, 0, 0).loss;
      right += delta > 0 ? 1 : 0;
    }
    const auto count = static_cast<double>(all.size());
    return {loss / count, {{"accuracy", right / count}}};
  }

 private:
  /// A set with the reference's log-probabilities.
  struct Labelled {
    const Examples& examples;
    Examples mismatched;
    std::vector<float> references{}, mismatched_references{};
  };

  Labelled labelled(const Examples& examples, const ReferenceFor& reference_for) {
    const auto references_of = [&](const Examples& set) {
      return reference_for(set, set.size(), [&] { return scorer_.log_probabilities(set); });
    };
    Labelled set{examples, mismatched_answers(examples, context_.seq), references_of(examples)};
    set.mismatched_references = references_of(set.mismatched);
    return set;
  }

  static float side_of(const Labelled& set, int64_t example) {
    return set.examples.is_desirable[example] == 1 ? 1 : -1;
  }
  [[nodiscard]] float weight_of(float side) const {
    return side > 0 ? 1 : settings_.undesirable_weight;
  }

  double kl_of(const Labelled& set, const std::vector<int64_t>& examples) {
    Examples some{set.mismatched.tokenizer};
    double sum = 0;
    for (const int64_t i : examples) {
      some.add(set.mismatched.ids_of(i), set.mismatched.scored_of(i), context_.seq);
      sum -= set.mismatched_references[i];
    }
    for (const float now : scorer_.log_probabilities(some)) sum += now;
    return std::max(sum / static_cast<double>(examples.size()), 0.0);
  }

  TaskContext context_;
  KtoSettings settings_;
  Scorer scorer_;
  Labelled train_, validation_;
  ExampleLoader loader_;
  int64_t step_ = 0;
};

}  // namespace

std::shared_ptr<const Objective> kto_objective(const KtoSettings& settings) {
  return std::make_shared<KtoObjective>(settings.beta);
}

std::unique_ptr<Task> kto_task(const TaskContext& context, const ExampleSets& sets,
                               const KtoSettings& settings, const ReferenceFor& reference_for) {
  return std::make_unique<KtoTask>(context, sets, settings, reference_for);
}

}  // namespace kiln
