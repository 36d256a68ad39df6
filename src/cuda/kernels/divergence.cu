#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/divergence.h"

namespace kiln::cuda {
namespace {

constexpr int kDivergenceThreads = 1024;

struct DivergenceProblem {
  const float *logits, *teacher_logits, *loss_weights;
  const int32_t* targets;
  float* losses;
  GradRef dlogits;
  int cols, teacher_cols, vocab;
  DivergenceForm form;
  float cap;
};

/// A row of logits, after any Softcap.
struct CappedRow {
  const float* values;
  float cap;

  __device__ float operator[](int i) const {
    return cap > 0 ? cap * tanhf(values[i] / cap) : values[i];
  }
};

/// By the whole block.
__device__ float row_log_sum_exp(const CappedRow& row, int count) {
  constexpr int kAtOnce = 8;
  float largest = -1e30F;
  float sum = 0;
  for (auto first = static_cast<int>(threadIdx.x); first < count;
       first += kAtOnce * kDivergenceThreads) {
    Floats<kAtOnce> x;
    const float before = largest;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + i * kDivergenceThreads;
      largest = fmaxf(largest, x[i] = column < count ? row[column] : -INFINITY);
    }
    sum *= expf(before - largest);
#pragma unroll
    for (const float logit : x.at) sum += expf(logit - largest);
  }
  const float of_row = block_reduce<Max>(largest);
  return of_row + logf(block_reduce<Add>(sum * expf(largest - of_row)));
}

/// A block for each row.
__global__ void __launch_bounds__(kDivergenceThreads) divergence_kernel(DivergenceProblem p) {
  await_previous_kernel();
  const int64_t row = blockIdx.x;
  const int count = p.targets[row] == kNoTarget ? 0 : p.vocab;
  const CappedRow student{p.logits + row * p.cols, p.cap};
  const CappedRow teacher{p.teacher_logits + row * p.teacher_cols, 0};
  const float of_student = row_log_sum_exp(student, count);
  const float of_teacher = row_log_sum_exp(teacher, count);
  const auto terms_at = [&](int i) {
    return p.form.of(student[i] - of_student, teacher[i] - of_teacher);
  };
  float loss = 0;
  float total = 0;
#pragma unroll 4
  for (auto i = static_cast<int>(threadIdx.x); i < count; i += kDivergenceThreads) {
    const DivergenceForm::Terms terms = terms_at(i);
    loss += terms.loss;
    total += terms.u;
  }
  loss = block_reduce<Add>(loss);
  if (threadIdx.x == 0) p.losses[row] = loss;
  if (p.dlogits.data == nullptr) return;
  total = block_reduce<Add>(total);
  const float weight = p.loss_weights[row];
  const float per_cap = p.cap > 0 ? 1 / p.cap : 0;
#pragma unroll 4
  for (auto i = static_cast<int>(threadIdx.x); i < p.cols; i += kDivergenceThreads) {
    float gradient = 0;
    if (i < count) {
      const float share = student[i] * per_cap;
      gradient = weight * (1 - share) * (1 + share) *
                 (terms_at(i).u - expf(student[i] - of_student) * total);
    }
    p.dlogits.put(row * p.cols + i, gradient);
  }
}

bool divergence(Launch& launch, const Divergence& op) {
  launch(divergence_kernel, {op.logits.rows(), kDivergenceThreads, 0, Start::kEarly},
         {op.logits.as<float>(), op.teacher_logits.as<float>(), op.loss_weights.as<float>(),
          op.targets.as<int32_t>(), op.losses.as<float>(), GradRef::of(op.dlogits, false),
          static_cast<int>(op.logits.cols()), static_cast<int>(op.teacher_logits.cols()),
          static_cast<int>(op.vocab), op.form, op.cap});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("block", divergence,
                                          {"loss_weights", "dlogits", "vocab", "beta", "cap"})});
});

}  // namespace
}  // namespace kiln::cuda
