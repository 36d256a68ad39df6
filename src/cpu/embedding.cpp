#include <numeric>

#include "cpu/simd.h"
#include "ops/embedding.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// A table is in bf16 if generation keeps the model so.
void add_row(const Tensor& table, int64_t row, float* y) {
  const int64_t c = table.cols();
  if (table.dtype() == DType::kF32) {
    add_to(y, table.as<float>() + row * c, c);
    return;
  }
  const uint16_t* bits = table.as<uint16_t>() + row * c;
  for (int64_t i = 0; i < c; ++i) y[i] += from_bf16(bits[i]);
}

bool embedding(Call& call, const Embedding& op) {
  if (call.dry()) return true;
  const auto* tokens = op.tokens.as<int32_t>();
  const auto* positions = op.positions.as<int32_t>();
  const int64_t seq = op.tokens.cols();
  const int64_t c = op.y.cols();
  for_pieces(op.y.rows(), 1, [&](int64_t row, int64_t) {
    float* y = op.y.as<float>() + row * c;
    std::fill_n(y, c, 0.0F);
    add_row(op.wte, tokens[row], y);
    if (op.wpe) add_row(op.wpe, positions != nullptr ? positions[row] : row % seq, y);
  });
  return true;
}

bool sort_tokens(Call& call, const SortTokens& op) {
  if (call.dry()) return true;
  const int64_t count = op.tokens.size();
  const auto* tokens = op.tokens.as<int32_t>();
  auto* keys = op.sorted.as<int32_t>();
  int32_t* places = keys + count;
  std::iota(places, places + count, 0);
  std::sort(places, places + count, [&](int32_t a, int32_t b) {
    return std::pair(tokens[a], a) < std::pair(tokens[b], b);
  });
  std::transform(places, places + count, keys, [&](int32_t place) { return tokens[place]; });
  return true;
}

bool embedding_backward(Call& call, const EmbeddingBackward& op) {
  if (call.dry()) return true;
  const auto* tokens = op.tokens.as<int32_t>();
  const auto* dy = op.dy.as<float>();
  auto* dwte = op.dwte.as<float>();
  auto* dwpe = op.dwpe.as<float>();
  const int64_t rows = op.dy.rows();
  const int64_t seq = op.tokens.cols();
  const int64_t c = op.dy.cols();
  if (!op.accumulate) std::fill_n(dwpe, op.dwpe.size(), 0.0F);
  // Threads own columns, so repeated tokens add up in one order.
  for_pieces(c, kColumnPiece, [&](int64_t first, int64_t count) {
    for (int64_t row = 0; row < rows; ++row) {
      if (dwte != nullptr) add_to(dwte + tokens[row] * c + first, dy + row * c + first, count);
      if (dwpe != nullptr) add_to(dwpe + row % seq * c + first, dy + row * c + first, count);
    }
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", embedding, {"positions", "no wpe"}), variant("cpu", sort_tokens, {"vocab"}),
       variant("cpu", embedding_backward, {"no dwte", "no dwpe", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cpu
