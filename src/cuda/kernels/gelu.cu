#include "cuda/kernels/elementwise.cuh"
#include "cuda/kernels/gelu.cuh"

namespace kiln::cuda {
namespace {

template <class T>
struct Forward {
  __device__ float operator()(int64_t /*index*/, float x) const { return gelu<T>(x); }
};

template <class T>
struct Backward {
  __device__ float operator()(int64_t /*index*/, float dy, float x) const {
    return dy * gelu_slope<T>(x);
  }
};

bool forward_packed(Launch& launch, const Gelu& op) {
  dispatch_width(op.x.dtype(), all_aligned(op.x, op.y), [&]<class T, int W>(T, Constant<W>) {
    launch(map_kernel<W, Forward<T>, T, T>, elementwise_grid(launch, op.x.size(), W), op.x.size(),
           op.y.as<T>(), op.x.as<T>());
  });
  return true;
}

bool backward_packed(Launch& launch, const GeluBackward& op) {
  dispatch_width(
      op.x.dtype(), all_aligned(op.dy, op.x, op.dx), [&]<class T, int W>(T, Constant<W>) {
        launch(map_kernel<W, Backward<T>, T, T, T>, elementwise_grid(launch, op.x.size(), W),
               op.x.size(), op.dx.as<T>(), op.dy.as<T>(), op.x.as<T>());
      });
  return true;
}

template <class T>
__global__ void backward_scalar_kernel(T* dx, const T* dy, const T* x, int64_t count) {
  const int64_t i = thread_index();
  if (i < count) dx[i] = static_cast<float>(dy[i]) * gelu_slope<T>(x[i]);
}

/// One element for each thread: in bf16, too few bytes in flight to hide memory's latency.
bool backward_scalar(Launch& launch, const GeluBackward& op) {
  const int threads = launch.block_size(256);
  dispatch(op.x.dtype(), [&]<class T>(T) {
    launch(backward_scalar_kernel<T>, {ceil_div(op.x.size(), threads), threads}, op.dx.as<T>(),
           op.dy.as<T>(), op.x.as<T>(), op.x.size());
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("packed", forward_packed), variant("packed", backward_packed),
                  variant("scalar", backward_scalar, {}, Use::kOnRequest)});
});

}  // namespace
}  // namespace kiln::cuda
