#include <kiln/error.h>
#include <kiln/node_launcher.h>

#include "noise_kernel.h"

namespace {

__host__ __device__ float sign_for(std::uint64_t seed, std::int64_t index) {
  const std::uint64_t z = (seed * 1000003 + index + 1) * 0x9e3779b97f4a7c15ULL;
  return ((z ^ (z >> 29U)) * 0xbf58476d1ce4e5b9ULL) >> 63U == 0 ? 1.0F : -1.0F;
}

// The first argument is the launcher's id for this launch.
__global__ void flip_kernel(unsigned /*node*/, std::uint64_t seed, const float* x, float* y,
                            std::int64_t count) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] * sign_for(seed, i);
}

}  // namespace

void flip_signs(kiln::Device& device, const kiln::Tensor& x, const kiln::Tensor& y,
                const std::function<std::uint64_t()>& seed) {
  if (!device.is_gpu()) {
    const std::uint64_t now = seed();
    for (std::int64_t i = 0; i < x.size(); ++i)
      y.as<float>()[i] = x.as<float>()[i] * sign_for(now, i);
    return;
  }
  constexpr unsigned kThreads = 256;
  kiln::NodeConfig config{.stream = device.stream(),
                          .grid = {static_cast<unsigned>((x.size() - 1) / kThreads + 1), 1, 1},
                          .block = {kThreads, 1, 1}};
  // Only the library that holds a kernel can look it up.
  if (cudaGetFuncBySymbol(&config.function, reinterpret_cast<const void*>(flip_kernel)) !=
      cudaSuccess) {
    throw kiln::Error("cannot find flip_kernel");
  }
  kiln::launch_node(
      flip_kernel, config, [seed](std::uint64_t& argument, auto&...) { argument = seed(); }, 0,
      x.as<float>(), y.as<float>(), x.size());
}
