#pragma once

#include "cuda/kernels/bias_grad.cuh"
#include "ops/delta_net.h"

namespace kiln::cuda {

/// The tensors of DeltaRule or DeltaRuleBackward, as kernels take them.
template <class T>
struct DeltaOperands {
  explicit DeltaOperands(const DeltaRule& op) : DeltaOperands(op, op.y) {}

  /// The backward pass leaves its parameters' gradients in so many partial rows.
  DeltaOperands(const Launch& launch, const DeltaRuleBackward& op, int64_t parts)
      : DeltaOperands(op, op.dy) {
    dqkv = op.dqkv.as<T>();
    dx = op.dx.as<T>();
    if (op.da_log || op.ddt_bias)
      partial = make_partial_sums(launch, parts, shape.value_heads, {op.da_log, op.ddt_bias},
                                  op.accumulate);
  }

  void finish(const Launch& launch) const {
    if (partial.count > 0) finish_column_sums(launch, partial);
  }

  // In these, `token` counts through all rows.
  [[nodiscard]] __device__ int start_of(int64_t token) const {
    return starts != nullptr ? starts[token] : 0;
  }
  [[nodiscard]] __device__ DeltaGates gates_of(int64_t token, int64_t head) const {
    const T* row = x + token * shape.width();
    return {row[shape.b_column(head)], row[shape.a_column(head)], a_log[head], dt_bias[head]};
  }
  /// Stores the gradients of b and a, and adds to the sums for a_log and dt_bias.
  __device__ void store_gate_grads(int64_t token, int64_t head, const DeltaGates& gates, float db,
                                   float dg, float2& sums) const {
    dx[token * shape.width() + shape.b_column(head)] = db;
    dx[token * shape.width() + shape.a_column(head)] = dg * gates.dg_da;
    sums = {sums.x + dg * gates.g, sums.y + dg * gates.dg_da};
  }
  __device__ void store_sums(int64_t part, int64_t head, float2 sums) const {
    if (partial.count == 0) return;
    partial.row(part, 0)[head] = sums.x;
    partial.row(part, 1)[head] = sums.y;
  }

  T *qkv, *x;
  const float *a_log, *dt_bias;
  const int32_t* starts;
  T* y;  ///< In the backward pass, dy.
  DeltaShape shape;
  int batch, seq;
  T* dqkv = nullptr;
  T* dx = nullptr;
  PartialSums partial{};

 private:
  template <class TypedOp>
  DeltaOperands(const TypedOp& op, const Tensor& output)
      : qkv(op.qkv.template as<T>()),
        x(op.x.template as<T>()),
        a_log(op.a_log.template as<float>()),
        dt_bias(op.dt_bias.template as<float>()),
        starts(op.sequence_starts.template as<int32_t>()),
        y(output.as<T>()),
        shape(op.shape),
        batch(static_cast<int>(op.qkv.shape()[0])),
        seq(static_cast<int>(op.qkv.shape()[1])) {}
};

}  // namespace kiln::cuda
