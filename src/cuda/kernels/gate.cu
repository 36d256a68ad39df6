#include "cuda/kernels/swiglu.cuh"
#include "ops/gate.h"

namespace kiln::cuda {
namespace {

template <class T>
struct Problem {
  template <class TypedOp>
  Problem(const TypedOp& op, const Tensor& y)
      : gates(op.gates.template as<T>()),
        values(op.values.template as<T>()),
        gate_columns(op.gate_columns),
        value_columns(op.value_columns),
        gate_stride(op.gates.cols()),
        value_stride(op.values.cols()),
        cols(y.cols()),
        size(y.size()),
        gelu(op.gelu) {}

  [[nodiscard]] __device__ int64_t in_gates(int64_t i) const {
    return i / cols * gate_stride + gate_columns[i % cols];
  }
  [[nodiscard]] __device__ int64_t in_values(int64_t i) const {
    return i / cols * value_stride + value_columns[i % cols];
  }

  /// A gate's factor, and the slope of that.
  [[nodiscard]] __device__ float2 opening(float gate) const {
    if (gelu) return {SwigluPoint<T, true>(gate, 1).y(), SwigluPoint<T, true>(gate, 1).dgate(1)};
    const float sigmoid = sigmoid_for<T>(gate);
    return {sigmoid, sigmoid * (1 - sigmoid)};
  }

  const T *gates, *values;
  Columns gate_columns, value_columns;
  int64_t gate_stride, value_stride, cols, size;
  bool gelu;
};

template <class T, int W>
__global__ void __launch_bounds__(1024) forward_kernel(Problem<T> p, T* y) {
  release_next_kernel_if_small();
  await_previous_kernel();
  const int64_t at = thread_index() * W;
  if (at >= p.size) return;
  const auto gates = Pack<T, W>::load(p.gates + p.in_gates(at));
  Floats<W> values = Pack<T, W>::load(p.values + p.in_values(at)).floats();
#pragma unroll
  for (int i = 0; i < W; ++i) values[i] *= p.opening(gates[i]).x;
  Pack<T, W>::of(values).store(y + at);
}

template <class T, int W>
__global__ void __launch_bounds__(1024)
    backward_kernel(Problem<T> p, const T* dy, T* dgates, T* dvalues) {
  await_previous_kernel();
  const int64_t at = thread_index() * W;
  if (at >= p.size) return;
  const auto d = Pack<T, W>::load(dy + at);
  Floats<W> gates = Pack<T, W>::load(p.gates + p.in_gates(at)).floats();
  Floats<W> values = Pack<T, W>::load(p.values + p.in_values(at)).floats();
#pragma unroll
  for (int i = 0; i < W; ++i) {
    const float2 opening = p.opening(gates[i]);
    gates[i] = d[i] * values[i] * opening.y;
    values[i] = d[i] * opening.x;
  }
  Pack<T, W>::of(gates).store(dgates + p.in_gates(at));
  if (dvalues != nullptr) Pack<T, W>::of(values).store(dvalues + p.in_values(at));
}

template <class TypedOp, class... Tensors>
bool is_packed(const TypedOp& op, const Tensors&... others) {
  const auto has_whole_packs = [&](const Columns& c) {
    return (c.first | c.run | c.step) * size_of(op.gates.dtype()) % 16 == 0;
  };
  return has_whole_packs(op.gate_columns) && has_whole_packs(op.value_columns) &&
         rows_are_packed(op.gates) && rows_are_packed(op.values, others...);
}

Grid grid_for(const Launch& launch, int64_t packs) {
  const int threads = launch.block_size(256);
  return {ceil_div(packs, threads), threads, 0, Start::kEarly};
}

bool forward(Launch& launch, const Gate& op) {
  dispatch_width(op.y.dtype(), is_packed(op, op.y), [&]<class T, int W>(T, Constant<W>) {
    launch(forward_kernel<T, W>, grid_for(launch, op.y.size() / W), Problem<T>(op, op.y),
           op.y.as<T>());
  });
  return true;
}

bool backward(Launch& launch, const GateBackward& op) {
  dispatch_width(op.dy.dtype(), is_packed(op, op.dy, op.dgates, op.dvalues),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(backward_kernel<T, W>, grid_for(launch, op.dy.size() / W),
                          Problem<T>(op, op.dy), op.dy.as<T>(), op.dgates.as<T>(),
                          op.dvalues.as<T>());
                 });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("packed", forward, {"gate_columns", "value_columns", "gelu"}),
       variant("packed", backward, {"gate_columns", "value_columns", "gelu", "no dvalues"})});
});

}  // namespace
}  // namespace kiln::cuda
