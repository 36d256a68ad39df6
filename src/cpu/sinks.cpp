#include "ops/sinks.h"
#include <cmath>
#include "cpu/activation.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// Calls body(index in lse, first index in y, head size) for one head of each token.
template <class Body>
void for_each_token(const Tensor& y, const Tensor& lse, int64_t head, const Body& body) {
  const int64_t heads = lse.shape()[1];
  const int64_t seq = lse.cols();
  const int64_t size = y.cols() / heads;
  for (int64_t token = 0; token < y.rows(); ++token)
    body((token / seq * heads + head) * seq + token % seq, (token * heads + head) * size, size);
}

bool add_sinks(Call& call, const AddSinks& op) {
  if (call.dry()) return true;
  for_pieces(op.sinks.size(), 1,
             [&, y = op.y.as<float>(), lse = op.lse.as<float>()](int64_t head, int64_t) {
               const float sink = op.sinks.as<float>()[head];
               for_each_token(op.y, op.lse, head, [&](int64_t at, int64_t first, int64_t size) {
                 const float share = sigmoid(lse[at] - sink);
                 for (int64_t i = first; i < first + size; ++i) y[i] *= share;
                 lse[at] =
                     std::max(lse[at], sink) + std::log1p(std::exp(-std::abs(lse[at] - sink)));
               });
             });
  return true;
}

bool sinks_backward(Call& call, const SinksBackward& op) {
  if (call.dry()) return true;
  for_pieces(op.sinks.size(), 1, [&](int64_t head, int64_t) {
    float& dsink = op.dsinks.as<float>()[head];
    double sum = op.accumulate ? dsink : 0;
    for_each_token(op.y, op.lse, head, [&](int64_t at, int64_t first, int64_t size) {
      sum -= std::exp(op.sinks.as<float>()[head] - op.lse.as<float>()[at]) *
             dot(op.dy.as<float>() + first, op.y.as<float>() + first, size);
    });
    dsink = static_cast<float>(sum);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", add_sinks), variant("cpu", sinks_backward, {"accumulate"})});
});

}  // namespace
}  // namespace kiln::cpu
