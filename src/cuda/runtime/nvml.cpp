// NVML comes with the driver, so it is opened at run time.

#include "cuda/runtime/nvml.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>

#include "cuda/runtime/runtime.h"

namespace kiln::cuda {
namespace {

class Nvml {
 public:
  Nvml() {
    std::array<char, 32> bus{};
    int index = 0;
    if (library_ == nullptr || cudaGetDevice(&index) != cudaSuccess ||
        cudaDeviceGetPCIBusId(bus.data(), bus.size(), index) != cudaSuccess)
      return;
    call("nvmlInit_v2");
    call("nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &device_);
  }

  explicit operator bool() const { return device_ != nullptr; }

  /// Calls one of NVML's getters. Returns 0 for a value that the GPU does not report.
  template <class T = unsigned, class... Selectors>
  [[nodiscard]] T read(const char* function, Selectors... selectors) const {
    T value{};
    call(function, device_, selectors..., &value);
    return value;
  }

 private:
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (void* function = dlsym(library_, name))
      reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  void* library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* device_ = nullptr;
};

std::string_view cap_of(uint64_t reasons) {
  constexpr uint64_t kPower = 0x4U | 0x80U;
  constexpr uint64_t kThermal = 0x20U | 0x40U;
  if ((reasons & kPower) != 0) return "power cap";
  if ((reasons & kThermal) != 0) return "thermal cap";
  return reasons != 0 ? "other cap" : "no cap";
}

}  // namespace

std::string read_load_from_nvml() {
  static const Nvml nvml;
  if (!nvml) return "the driver's NVML library is not available";
  constexpr int kSmClock = 1;
  constexpr int kGpuSensor = 0;
  constexpr int kSlowdown = 1;
  const auto [compute, memory] =
      nvml.read<std::array<unsigned, 2>>("nvmlDeviceGetUtilizationRates");
  return fmt::format(
      "compute {}.0% | memory: {}.0% | fan: {:2}% | {:4} MHz / {:4} MHz | {:3} W / {:3} W | {}°C / "
      "{}°C | {}",
      compute, memory, nvml.read("nvmlDeviceGetFanSpeed"),
      nvml.read("nvmlDeviceGetClockInfo", kSmClock),
      nvml.read("nvmlDeviceGetMaxClockInfo", kSmClock), nvml.read("nvmlDeviceGetPowerUsage") / 1000,
      nvml.read("nvmlDeviceGetPowerManagementLimit") / 1000,
      nvml.read("nvmlDeviceGetTemperature", kGpuSensor),
      nvml.read("nvmlDeviceGetTemperatureThreshold", kSlowdown),
      cap_of(nvml.read<uint64_t>("nvmlDeviceGetCurrentClocksThrottleReasons")));
}

}  // namespace kiln::cuda
