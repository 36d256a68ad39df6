#include "cuda/kernels/bias_grad.cuh"
#include "system/log.h"

namespace kiln::cuda {
namespace {

template <class TypedOp>
Cudnn::Key key_of(const TypedOp& op, Cudnn::Pass pass) {
  return {op.qkv.shape()[0], op.heads, op.qkv.shape()[1], op.qkv.cols() / 3 / op.heads,
          op.qkv.dtype(),    pass,     op.dropout.rate};
}

bool user_chose_another(const Launch& launch, std::string_view op) {
  const KernelChoices& choices = launch.call().executor().options().kernels;
  const auto chosen = choices.find(op);
  return chosen != choices.end() && chosen->second.variant != "cudnn";
}

/// Why cuDNN cannot do this; empty if it can.
std::string refusal(const Launch& launch, Cudnn::Key key, bool aligned) {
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
  key.pass = Cudnn::Pass::kTraining;
  const std::string forward = cudnn.prepare(key).refusal;
  key.pass = Cudnn::Pass::kBackward;
  return forward.empty() ? cudnn.prepare(key).refusal : forward;
}

__global__ void seed_kernel(unsigned /*node*/, DropoutMask mask, uint64_t* seed_and_offset) {
  seed_and_offset[0] = mask.random.bits(0) >> 1U;
  seed_and_offset[1] = 0;
}

void add_thirds(Cudnn::Pointers& pointers, Cudnn::Uid first, const Tensor& qkv) {
  for (int64_t third = 0; third < 3; ++third) {
    pointers[first + third] = qkv.as<bf16>() + third * (qkv.cols() / 3);
  }
}

/// `pointers` has the tensors that only this pass uses.
template <class TypedOp>
void execute(const Launch& launch, const TypedOp& op, const Cudnn::Key& key,
             Cudnn::Pointers pointers) {
  add_thirds(pointers, Cudnn::kQ, op.qkv);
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

bool accepts(const Launch& launch, const Cudnn::Key& key, bool aligned) {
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

bool backward(Launch& launch, const AttentionBackward& op) {
  const Cudnn::Key key = key_of(op, Cudnn::Pass::kBackward);
  if (!accepts(launch, key, all_aligned(op.qkv, op.y, op.lse, op.dy, op.dqkv))) return false;
  Cudnn::Pointers pointers{{Cudnn::kDy, op.dy.data()}};
  add_thirds(pointers, Cudnn::kDq, op.dqkv);
  execute(launch, op, key, pointers);
  sum_columns(launch, {op.dqkv, op.dbias, op.accumulate});
  return true;
}

}  // namespace

Variants cudnn_attention_variants() {
  return {variant("cudnn", forward), variant("cudnn", backward)};
}

}  // namespace kiln::cuda
