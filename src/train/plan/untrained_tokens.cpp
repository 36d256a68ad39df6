#include "train/plan/untrained_tokens.h"

#include <fmt/ranges.h>

#include <numeric>
#include <set>

#include "core/host_tensor.h"
#include "core/statistics.h"
#include "data/holdout.h"
#include "system/log.h"

namespace kiln {
namespace {

double dot(const Tensor& table, int64_t one, int64_t other) {
  const Tensor a = with_dtype(table.slice(one, 1), DType::kF32);
  const Tensor b = with_dtype(table.slice(other, 1), DType::kF32);
  return std::inner_product(a.as<float>(), a.as<float>() + a.size(), b.as<float>(), 0.0);
}

double usual_norm(const Tensor& table) {
  constexpr int64_t kSampled = 63;
  std::vector<double> norms(kSampled);
  for (int64_t i = 0; i < kSampled; ++i) {
    const int64_t row = i * table.rows() / kSampled;
    norms[i] = std::sqrt(dot(table, row, row));
  }
  return median(norms);
}

/// Training pulls the rows of tokens that never occur towards zero, or all in one direction. So
/// such a row is tiny, or nearly the same as that of a token beside it. The cosine for <|im_end|>
/// is 0.9999 in SmolLM2-135M, and 0.991 in its instruct model, which has learned to stop.
bool looks_untrained(const Tensor& table, int64_t token, double usual) {
  constexpr int64_t kNeighbours = 16;
  constexpr double kTiny = 0.1;
  constexpr double kSameDirection = 0.997;
  const double norm = std::sqrt(dot(table, token, token));
  if (norm <= kTiny * usual) return true;
  const int64_t end = std::min(token + kNeighbours + 1, table.rows());
  for (int64_t other = std::max<int64_t>(token - kNeighbours, 0); other < end; ++other) {
    if (other != token &&
        dot(table, token, other) > kSameDirection * norm * std::sqrt(dot(table, other, other)))
      return true;
  }
  return false;
}

/// By id. Of a long text, it looks at stretches from all over.
std::vector<bool> tokens_in(const Dataset& data, int64_t vocab) {
  const std::vector<int32_t> of_text =
      data.examples ? std::vector<int32_t>() : sample_of(data.train);
  std::vector<bool> occurs(vocab);
  for (const int32_t id : data.examples ? data.examples->train.ids : of_text) occurs.at(id) = true;
  return occurs;
}

/// The stop tokens and the added tokens, such as a template's, that the training data has.
std::set<int32_t> markers_in(const Dataset& data, int64_t vocab) {
  std::set<int32_t> markers(data.tokenizer.stop_tokens().begin(),
                            data.tokenizer.stop_tokens().end());
  if (const auto& rules = data.tokenizer.vocabulary().rules) {
    for (const AddedTokens* added : {&rules->added, &rules->normalized_added}) {
      for (const AddedToken& token : added->all()) markers.insert(token.id);
    }
  }
  const std::vector<bool> occurs = tokens_in(data, vocab);
  std::erase_if(markers, [&](int32_t id) { return id >= vocab || !occurs[id]; });
  return markers;
}

std::set<int32_t> untrained_tokens(const ModelSource& model, const Dataset& data) {
  const Config& config = model.config();
  const std::set<int32_t> markers = markers_in(data, config.vocab);
  std::set<int32_t> found = data.gets_template ? markers : std::set<int32_t>();
  for (int64_t id = data.first_new_token; id < config.vocab; ++id)
    found.insert(static_cast<int32_t>(id));
  // A dry run downloads no weights.
  if (std::ranges::includes(found, markers) || !model.is_fetched()) return found;
  const WeightSource weights = model.weights(0);
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    if (!parameter.is_vocabulary()) continue;
    const Tensor table = weights.read(parameter);
    const double usual = usual_norm(table);
    for (const int32_t id : markers) {
      if (looks_untrained(table, id, usual)) found.insert(id);
    }
  }
  return found;
}

}  // namespace

void train_untrained_tokens(ModelSource& model, LoraSettings& settings, const Dataset& data,
                            const distributed::ProcessGroup& group) {
  LoraConfig lora = model.config().lora;
  if (!lora || lora.trains_embeddings || model.is_fresh()) return;
  std::set<int32_t> tokens = untrained_tokens(model, data);
  for (const int32_t id : lora.token_rows.ids()) tokens.erase(id);
  group.require_same({{"the untrained tokens", fmt::format("{}", fmt::join(tokens, " "))}});
  if (lora.token_rows.size() + std::ssize(tokens) > TokenRows::kMost) {
    notice_once(fmt::format("the model has yet to learn {} tokens, so its embedding and head train",
                            tokens.size()));
    settings.train_embeddings = true;
    settings.apply_to(model);
    return;
  }
  for (const int32_t id : tokens) lora.token_rows.add(id);
  model.train_adapter(lora);
}

}  // namespace kiln
