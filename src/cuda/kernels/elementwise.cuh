#pragma once

#include "cuda/kernels/pack.cuh"

namespace kiln::cuda {

/// Packs that a thread loads before it uses any, to keep enough bytes in flight.
inline constexpr int kPacksPerThread = 2;

template <class Out, int W, class Function, class... In>
__device__ void map_loaded(const Function& function, Out* out, int64_t first,
                           const Pack<In, W>&... in) {
  Floats<W> result;
#pragma unroll
  for (int i = 0; i < W; ++i) result[i] = function(first + i, in[i]...);
  Pack<Out, W>::of(result).store(out + first);
}

/// out[i] = function(i, in[i]...), W at a time. `out` may be one of the inputs.
template <int W, class Function, class Out, class... In>
__device__ void map_elements(const Function& function, int64_t count, Out* out, const In*... in) {
  static_assert(kPacksPerThread == 2);
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x * kPacksPerThread + threadIdx.x) * W;
  const int64_t second = first + int64_t{blockDim.x} * W;
  if (second + W <= count) {
    // Arguments are evaluated before the calls, so both packs of each input are in flight.
    [&](const Pack<In, W>&... earlier) {
      [&](const Pack<In, W>&... later) {
        map_loaded<Out, W, Function, In...>(function, out, first, earlier...);
        map_loaded<Out, W, Function, In...>(function, out, second, later...);
      }(Pack<In, W>::load(in + second)...);
    }(Pack<In, W>::load(in + first)...);
    return;
  }
  for (int64_t start = first; start <= second; start += second - first) {
    for (int64_t i = start; i < start + W && i < count; ++i) {
      map_loaded<Out, 1, Function, In...>(function, out, i, Pack<In, 1>::load(in + i)...);
    }
  }
}

template <int W, class Function, class Out, class... In>
__global__ void __launch_bounds__(1024) map_kernel(int64_t count, Out* out, const In*... in) {
  await_previous_kernel();
  map_elements<W>(Function{}, count, out, in...);
}

inline Grid elementwise_grid(const Launch& launch, int64_t count, int width) {
  const int threads = launch.block_size(256);
  return {ceil_div(count, int64_t{threads} * width * kPacksPerThread), threads, 0, Start::kEarly};
}

}  // namespace kiln::cuda
