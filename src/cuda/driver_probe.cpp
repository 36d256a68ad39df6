#include "cuda/driver_probe.h"

#include <dlfcn.h>

#include <array>

namespace kiln::cuda {

std::optional<DriverReport> probe_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return std::nullopt;
  // A build without CUDA has no cuda.h, so the functions' types follow from their arguments here.
  const auto call = [library]<class... Arguments>(const char* name, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
  };
  DriverReport report;
  if (const int status = call("cuInit", 0U); status != 0) {
    const char* text = nullptr;
    call("cuGetErrorString", status, &text);
    report.error = text != nullptr ? text : "error " + std::to_string(status);
    return report;
  }
  int version = 0;
  call("cuDriverGetVersion", &version);
  report.cuda_major = version / 1000;
  int count = 0;
  call("cuDeviceGetCount", &count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    constexpr int kCapabilityMajor = 75;  // Two values of CUdevice_attribute.
    constexpr int kCapabilityMinor = 76;
    int device = 0;
    int major = 0;
    int minor = 0;
    call("cuDeviceGet", &device, ordinal);
    call("cuDeviceGetAttribute", &major, kCapabilityMajor, device);
    call("cuDeviceGetAttribute", &minor, kCapabilityMinor, device);
    if (10 * major + minor <= report.capability) continue;
    std::array<char, 256> name{};
    call("cuDeviceGetName", name.data(), static_cast<int>(name.size()), device);
    report.card = name.data();
    report.capability = 10 * major + minor;
  }
  return report;
}

}  // namespace kiln::cuda
