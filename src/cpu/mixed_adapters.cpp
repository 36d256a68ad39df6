#include "ops/mixed_adapters.h"
#include <algorithm>
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool keep_own_columns(Call& call, const KeepOwnColumns& op) {
  if (call.dry()) return true;
  const int32_t* owners = op.owners.as<int32_t>();
  const int64_t cols = op.x.cols();
  for (int64_t row = 0; row < op.x.rows(); ++row) {
    float* x = op.x.as<float>() + row * cols;
    const int32_t adapter = op.adapters.as<int32_t>()[row];
    for (int64_t col = 0; col < cols; ++col) x[col] = owners[col] == adapter ? x[col] : 0;
  }
  return true;
}

/// Calls body(row, k, id) for each of the tokens that a row's adapter owns.
template <class Body>
void for_each_own_token(const Tensor& adapters, const OwnedTokens& owned, const Body& body) {
  for (int64_t row = 0; row < adapters.size(); ++row) {
    for (int64_t k = 0; k < owned.ids.size(); ++k) {
      if (owned.owners.as<int32_t>()[k] == adapters.as<int32_t>()[row])
        body(row, k, owned.ids.as<int32_t>()[k]);
    }
  }
}

bool place_own_embeddings(Call& call, const PlaceOwnEmbeddings& op) {
  if (call.dry()) return true;
  const int64_t cols = op.x.cols();
  for_each_own_token(op.adapters, op.owned, [&](int64_t row, int64_t k, int32_t id) {
    if (id == op.tokens.as<int32_t>()[row])
      std::copy_n(op.rows.as<float>() + k * cols, cols, op.x.as<float>() + row * cols);
  });
  return true;
}

bool place_own_logits(Call& call, const PlaceOwnLogits& op) {
  if (call.dry()) return true;
  for_each_own_token(op.adapters, op.owned, [&](int64_t row, int64_t k, int32_t id) {
    op.logits.as<float>()[row * op.logits.cols() + id] =
        op.own.as<float>()[row * op.own.cols() + k];
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", keep_own_columns), variant("cpu", place_own_embeddings),
                  variant("cpu", place_own_logits)});
});

}  // namespace
}  // namespace kiln::cpu
