#include "infer/logit_rules.h"
#include <cstring>
#include "core/host_tensor.h"

namespace kiln {

LogitRules::LogitRules(const Executor& executor, int64_t slots, int64_t vocab)
    : executor_(executor),
      tallies_(executor.allocate({slots, vocab}, DType::kI32)),
      biases_(executor.allocate({slots, vocab}, DType::kF32)),
      masks_(executor.allocate({slots, ceil_div(vocab, 8)}, DType::kU8)) {
  if (!executor.dry())
    staged_masks_ = executor.backend().allocate_staging(masks_.shape(), DType::kU8);
}

void LogitRules::start(int32_t slot, std::span<const int32_t> tokens, std::size_t prompt_size,
                       const SamplerSettings& sampler) {
  const Tensor tallies = host_tensor({tallies_.cols()}, DType::kI32);
  add_tallies(tokens, prompt_size, elements<int32_t>(tallies));
  // The op adds this again, even if the token is the prompt's.
  if (tokens.back() < tallies.size()) tallies.as<int32_t>()[tokens.back()] -= Penalties::kGenerated;
  executor_.upload(tallies, tallies_.slice(slot, 1));
  executor_.fill_bytes(biases_.slice(slot, 1), 0);
  set_mask(slot, {});
  if (sampler.biases.empty()) return;
  const Tensor biases = host_tensor({biases_.cols()});
  for (const auto& [id, bias] : sampler.biases) biases.as<float>()[id] += bias;
  executor_.upload(biases, biases_.slice(slot, 1));
}

void LogitRules::set_mask(int32_t slot, std::span<const int32_t> mask) {
  const std::span<uint8_t> bytes = elements<uint8_t>(staged_masks_.slice(slot, 1));
  std::ranges::fill(bytes, mask.empty() ? 0xff : 0);
  if (!mask.empty())
    std::memcpy(bytes.data(), mask.data(), std::min(bytes.size(), mask.size_bytes()));
  has_new_masks_ = true;
}

void LogitRules::send_masks() {
  if (std::exchange(has_new_masks_, false)) executor_.copy(staged_masks_, masks_);
}

Tensor LogitRules::adjusted(Executor& executor, const Tensor& logits, const Tensor& tokens,
                            const Tensor& slots, const Tensor& penalties) const {
  Tensor result = executor.allocate(logits.shape(), DType::kF32);
  executor.run(AdjustLogits{logits, tokens, slots, penalties, tallies_, biases_, masks_, result});
  return result;
}

}  // namespace kiln
