#include "train/task/preferences.h"
#include <algorithm>
#include "core/host_tensor.h"
#include "data/example_loader.h"

namespace kiln {
namespace {

/// A set of preferences, and how they are learned.
struct Preferences {
  const Examples& examples;
  PreferenceLoss loss;
  std::vector<float> references{};  ///< Each pair's. Without them it is 0.
};

/// Fills the sides of an example that starts at this place in the batch, and returns its end. ORPO
/// also has cross-entropy on a chosen sequence, prompt included, so there each token weighs 1.
int64_t mark_answer(const Preferences& set, int64_t example, const Batch& batch, int64_t at) {
  const bool is_chosen = example % 2 == 0;
  const std::span<const uint8_t> scored = set.examples.scored_of(example);
  const auto length =
      static_cast<float>(set.loss.kind == PreferenceKind::kDpo ? 1 : std::ranges::count(scored, 1));
  for (std::size_t next = 1; next < scored.size(); ++next, ++at) {
    if (scored[next] == 1) batch.pairs.sides.as<float>()[at] = (is_chosen ? 1.0F : -1.0F) / length;
    if (!is_chosen || set.loss.kind != PreferenceKind::kOrpo) continue;
    batch.targets.as<int32_t>()[at] = set.examples.ids_of(example)[next];
    batch.loss_weights.as<float>()[at] = 1;
  }
  return at;
}

/// Whole pairs can leave much of a row empty. As short sequences, that costs attention little.
void shorten_padding(const Batch& batch, Span padding) {
  constexpr int64_t kLength = 64;
  for (int64_t at = padding.first; at < padding.end(); ++at) {
    const auto position = static_cast<int32_t>((at - padding.first) % kLength);
    batch.positions.as<int32_t>()[at] = position;
    batch.sequence_starts.as<int32_t>()[at] =
        static_cast<int32_t>(at % batch.tokens.cols()) - position;
  }
}

/// Rows of whole pairs, each with a share of 1.
Batch pair_batch(const Preferences& set, const Packing& packing, int64_t first_row, int64_t rows,
                 int64_t seq) {
  Batch batch = packed_batch(packing, first_row, rows, seq);
  const Shape shape{rows, seq};
  batch.loss_weights = host_tensor(shape);
  batch.pairs = {host_tensor(shape, DType::kI32), host_tensor(shape), host_tensor(shape),
                 host_tensor(shape)};
  const PairPlanes& pairs = batch.pairs;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t at = row * seq;
    for (const int64_t example : packing.examples_in(first_row + row)) {
      if (example % 2 == 0) {
        std::fill_n(pairs.starts.as<int32_t>() + at, set.examples.positions_from(example),
                    at % seq);
        pairs.references.as<float>()[at] = set.references.empty() ? 0 : set.references[example / 2];
        pairs.shares.as<float>()[at] = 1;
      }
      at = mark_answer(set, example, batch, at);
    }
    std::fill_n(pairs.starts.as<int32_t>() + at, (row + 1) * seq - at, at % seq);
    shorten_padding(batch, {at, (row + 1) * seq - at});
  }
  return batch;
}

/// Sums over batches, each term times its share or its loss weight.
struct PairSums {
  double shares = 0, loss = 0, margin = 0, right = 0;
  double token_weights = 0, cross_entropy = 0;

  void add(const PreferenceLoss& form, const Batch& batch, const Tensor& losses) {
    for (const auto& [tokens, chosen, rejected, reference] : batch.pairs.pairs_in(losses)) {
      const double share = batch.pairs.shares.as<float>()[tokens.first];

      // The reference was rounded to fp32, and a model that has not changed must not beat it.
      const double delta = static_cast<float>(chosen - rejected) - reference;
      shares += share;
      loss += share * form.of(chosen, rejected, reference).loss;
      margin += share * form.beta * delta;
      right += delta > 0 ? share : 0;
    }
    for (int64_t i = 0; i < losses.size(); ++i) {
      token_weights += batch.loss_weights.as<float>()[i];
      cross_entropy += double{batch.loss_weights.as<float>()[i]} * losses.as<float>()[i];
    }
  }

  [[nodiscard]] StepScore means() const {
    return {loss / shares + (token_weights > 0 ? cross_entropy / token_weights : 0),
            {{"margin", margin / shares}, {"accuracy", right / shares}}};
  }
};

class PreferenceObjective final : public Objective {
 public:
  explicit PreferenceObjective(const PreferenceLoss& loss) : loss_(loss) {}

  [[nodiscard]] bool takes_pairs() const override { return true; }
  [[nodiscard]] bool shares_prefixes() const override { return true; }

  void weigh(const Batch& batch) const override {
    normalise_loss_weights({.loss_weights = batch.pairs.shares});
    if (loss_.kind == PreferenceKind::kOrpo) normalise_loss_weights(batch);
  }

  [[nodiscard]] Tensor backward(Executor& executor, const Weights& w, const Batch& batch,
                                const Tensor& hidden, const Tensor& losses,
                                const Pass& pass) const override {
    return pair_loss_backward(executor, w, batch, hidden, losses, pass, loss_);
  }

  [[nodiscard]] StepScore score(const Batch& batch, const Tensor& losses) const override {
    PairSums sums;
    sums.add(loss_, batch, losses);
    return sums.means();
  }

 private:
  PreferenceLoss loss_;
};

class PreferenceTask final : public Task {
 public:
  PreferenceTask(const TaskContext& context, const ExampleSets& sets, const PreferenceLoss& loss,
                 const ReferenceFor& reference_for)
      : context_(context),
        scorer_(context),
        train_{sets.train, loss},
        validation_{sets.validation, loss},
        loader_(sets.train, context.rows(), context.seq, context.seed) {
    if (!loss.has_reference()) return;
    for (Preferences* set : {&train_, &validation_})
      set->references =
          reference_for(set->examples, set->examples.size() / 2, [&] { return differences(*set); });
  }

  Batch batch(int64_t step) override {
    const auto [packing, first] = loader_.rows_of(step);
    return pair_batch(train_, packing, first, context_.rows(), context_.seq);
  }

  StepScore validate() override {
    PairSums sums;
    score(validation_, [&](const Batch& rows, const Tensor& losses, const auto&) {
      sums.add(validation_.loss, rows, losses);
    });
    for (double* sum : {&sums.shares, &sums.loss, &sums.margin, &sums.right, &sums.token_weights,
                        &sums.cross_entropy})
      *sum = context_.group.sum(*sum);
    return sums.means();
  }

 private:
  void score(const Preferences& set, const Scorer::UseBatch& use) {
    scorer_.for_own_batches(
        set.examples,
        [&](const Packing& packing, int64_t first) {
          return pair_batch(set, packing, first, context_.batch, context_.seq);
        },
        use);
  }

  std::vector<float> differences(const Preferences& set) {
    std::vector<float> own(set.examples.size() / 2);
    score(set, [&](const Batch& rows, const Tensor& losses, const std::vector<int64_t>& examples) {
      std::size_t next = 0;
      for (const auto& [tokens, chosen, rejected, reference] : rows.pairs.pairs_in(losses)) {
        if (rows.pairs.shares.as<float>()[tokens.first] > 0)
          own[examples[2 * next++] / 2] = static_cast<float>(chosen - rejected);
      }
    });
    return scorer_.merged(own);
  }

  TaskContext context_;
  Scorer scorer_;
  Preferences train_, validation_;
  ExampleLoader loader_;
};

}  // namespace

std::shared_ptr<const Objective> preference_objective(const PreferenceLoss& loss) {
  return std::make_shared<PreferenceObjective>(loss);
}

std::unique_ptr<Task> preference_task(const TaskContext& context, const ExampleSets& sets,
                                      const PreferenceLoss& loss,
                                      const ReferenceFor& reference_for) {
  return std::make_unique<PreferenceTask>(context, sets, loss, reference_for);
}

}  // namespace kiln
