#include "cuda/kernels/bias_grad.cuh"
#include "ops/attention.h"
#include "system/log.h"

namespace kiln::cuda {
namespace {

template <class TypedOp>
Cudnn::Key key_of(const TypedOp& op, Cudnn::Pass pass) {
  return {.batch = op.qkv.shape()[0],
          .seq = op.qkv.shape()[1],
          .heads = op.shape.heads,
          .kv_heads = op.shape.kv_heads,
          .head_size = op.shape.head_size,
          .window = op.shape.window,
          .dtype = op.qkv.dtype(),
          .pass = pass,
          .dropout = op.dropout.rate};
}

bool user_chose_another(const Launch& launch, std::string_view op) {
  const KernelChoices& choices = launch.call().executor().options().kernels;
  const auto chosen = choices.find(op);
  return chosen != choices.end() && !chosen->second.variant.starts_with("cudnn");
}

/// Why cuDNN cannot do this; empty if it can.
std::string refusal(const Launch& launch, const Cudnn::Key& key, bool aligned) {
  if (!launch.gpu().options().cudnn) return "cuDNN is turned off";
  if (key.dtype != DType::kBF16) return "cuDNN's has no fp32";
  if (key.head_size % 8 != 0 || !aligned) return "cuDNN's needs heads of aligned 16-byte packs";
  Cudnn& cudnn = launch.gpu().cudnn();
  if (key.dropout == 0) return cudnn.prepare(key).refusal;
  // cuDNN draws its own mask from our seed, so it must do both passes or neither.
  if (user_chose_another(launch, Attention::kName) ||
      user_chose_another(launch, AttentionBackward::kName)) {
    return "with dropout, both passes must come from one variant";
  }
  const auto refusal_of = [&](Cudnn::Pass pass) {
    Cudnn::Key other = key;
    other.pass = pass;
    return cudnn.prepare(other).refusal;
  };
  if (std::string forward = refusal_of(Cudnn::Pass::kTraining); !forward.empty()) return forward;
  if (key.pass >= Cudnn::Pass::kBackward) return refusal_of(key.pass);
  return refusal_of(Cudnn::Pass::kBackward).empty() ? "" : refusal_of(Cudnn::Pass::kAtomicBackward);
}

__global__ void seed_kernel(unsigned /*node*/, DropoutMask mask, uint64_t* seed_and_offset) {
  seed_and_offset[0] = mask.random.bits(0) >> 1U;
  seed_and_offset[1] = 0;
}

/// The queries, keys and values have three UIDs in a row.
void add_parts(Cudnn::Pointers& pointers, Cudnn::Uid first, const Tensor& qkv,
               const AttentionShape& shape) {
  pointers[first] = qkv.as<bf16>();
  pointers[first + 1] = qkv.as<bf16>() + shape.key_column(0);
  pointers[first + 2] = qkv.as<bf16>() + shape.value_column(0);
}

/// `pointers` has the tensors that only this pass uses.
template <class TypedOp>
void execute(const Launch& launch, const TypedOp& op, const Cudnn::Key& key,
             Cudnn::Pointers pointers) {
  add_parts(pointers, Cudnn::kQ, op.qkv, op.shape);
  pointers[Cudnn::kY] = op.y.data();
  if (op.lse) pointers[Cudnn::kLse] = op.lse.data();
  if (op.dropout) {
    auto* seed_and_offset = launch.scratch<uint64_t>(2);
    launch.masked(seed_kernel, {1, 1}, op.dropout, seed_and_offset);
    pointers[Cudnn::kSeed] = seed_and_offset;
    pointers[Cudnn::kOffset] = seed_and_offset + 1;
  }
  Cudnn& cudnn = launch.gpu().cudnn();
  const int64_t bytes = cudnn.prepare(key).workspace_bytes;
  void* workspace = bytes > 0 ? launch.scratch<uint8_t>(bytes) : nullptr;
  if (!launch.dry()) cudnn.execute(key, pointers, workspace, launch.stream());
}

/// cuDNN's backward pass for such heads does not repeat on all cards, and kiln's own does.
bool is_for_wide_kernels(const Cudnn::Key& key) {
  return (key.head_size == 256 || key.head_size == 512) && key.dtype == DType::kBF16 &&
         key.dropout == 0;
}

bool accepts(const Launch& launch, const Cudnn::Key& key, bool aligned) {
  if (is_for_wide_kernels(key)) return false;
  const std::string reason = refusal(launch, key, aligned);
  if (!reason.empty()) notice_once("attention falls back on kiln's own kernels: " + reason);
  return reason.empty();
}

bool forward(Launch& launch, const Attention& op) {
  const Cudnn::Key key = key_of(op, op.lse ? Cudnn::Pass::kTraining : Cudnn::Pass::kInference);
  if (!accepts(launch, key, all_aligned(op.qkv, op.y, op.lse))) return false;
  execute(launch, op, key, {});
  return true;
}

template <Cudnn::Pass Which>
bool backward(Launch& launch, const AttentionBackward& op) {
  const Cudnn::Key key = key_of(op, Which);
  const bool aligned = all_aligned(op.qkv, op.y, op.lse, op.dy, op.dqkv);
  if (Which == Cudnn::Pass::kBackward) {
    // The other plan is tried next.
    if (is_for_wide_kernels(key) || !refusal(launch, key, aligned).empty()) return false;
  } else {
    if (!accepts(launch, key, aligned)) return false;
    notice_once(
        "attention's backward pass takes cuDNN's non-deterministic plan, so this run will not "
        "repeat bit for bit; --no-cudnn is slower, and repeats");
  }
  Cudnn::Pointers pointers{{Cudnn::kDy, op.dy.data()}};
  add_parts(pointers, Cudnn::kDq, op.dqkv, op.shape);
  execute(launch, op, key, pointers);
  sum_columns(launch, {op.dqkv, op.dbias, op.accumulate});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kLibrary,
      {variant("cudnn", forward, {"heads", "kv_heads", "head_size", "window", "dropout", "no lse"}),
       variant("cudnn", backward<Cudnn::Pass::kBackward>,
               {"heads", "kv_heads", "head_size", "window", "dropout", "no dbias", "accumulate"}),
       variant("cudnn_atomic", backward<Cudnn::Pass::kAtomicBackward>,
               {"heads", "kv_heads", "head_size", "window", "dropout", "no dbias", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda
