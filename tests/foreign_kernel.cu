#include "foreign_kernel.h"
#include "kiln/node_launcher.h"

namespace foreign {
namespace {

__host__ __device__ float noise(std::uint64_t seed, std::int64_t index) {
  const std::uint64_t z = (seed * 1000003 + index + 1) * 0x9e3779b97f4a7c15ULL;
  return static_cast<float>(((z ^ (z >> 29U)) * 0xbf58476d1ce4e5b9ULL) >> 40U) * 0x1p-24F;
}

__global__ void noise_kernel(unsigned /*node*/, std::uint64_t seed, const float* x, float* y,
                             std::int64_t count) {
  for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x) y[i] += x[i] * noise(seed, i);
}

struct AppendDigit {
  char digit;
  double base;
  __device__ float operator()(float y) const { return static_cast<float>(base * y + digit); }
};

template <class Function>
__global__ void apply_kernel(unsigned /*node*/, Function function, float* y) {
  *y = function(*y);
}

template <class Kernel>
kiln::NodeConfig config_for(Kernel* kernel, const kiln::Device& device, unsigned threads) {
  kiln::NodeConfig config{.stream = device.stream(), .block = {threads, 1, 1}};
  cudaGetFuncBySymbol(&config.function, reinterpret_cast<const void*>(kernel));
  return config;
}

}  // namespace

void add_noise(kiln::Device& device, const kiln::Tensor& x, const kiln::Tensor& y,
               std::uint64_t& seed, std::uint64_t* draws) {
  const auto refresh = [&seed, draws](std::uint64_t& argument, auto&...) {
    if (draws != nullptr) seed = (*draws)++;
    argument = seed;
  };
  if (device.is_gpu()) {
    kiln::launch_node(noise_kernel, config_for(noise_kernel, device, 128), refresh, 0,
                      x.as<float>(), y.as<float>(), x.size());
    return;
  }
  std::uint64_t now = 0;
  refresh(now);
  for (std::int64_t i = 0; i < x.size(); ++i) y.as<float>()[i] += x.as<float>()[i] * noise(now, i);
}

void append_digit(kiln::Device& device, const kiln::Tensor& y, const int* digit) {
  kiln::launch_node(
      apply_kernel<AppendDigit>, config_for(apply_kernel<AppendDigit>, device, 1),
      [digit](AppendDigit& function, float*&) { function.digit = static_cast<char>(*digit); },
      AppendDigit{0, 10}, y.as<float>());
}

void wait_for_stream(kiln::Device& device) { cudaStreamSynchronize(device.stream()); }

}  // namespace foreign
