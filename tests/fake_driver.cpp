// Stands in for NVIDIA's libcuda.so.1, with one card. FAKE_CUDA is the newest CUDA that it runs, as
// in 13000, and FAKE_CAPABILITY the card's compute capability, as in 90.

#include <cstdio>
#include <cstdlib>
#include <string>

namespace {
int setting(const char* name) { return std::stoi(std::getenv(name)); }
}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are the driver's names.
extern "C" {

int cuInit(unsigned /*flags*/) { return 0; }

int cuDriverGetVersion(int* version) {
  *version = setting("FAKE_CUDA");
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  constexpr int kCapabilityMajor = 75;
  const int capability = setting("FAKE_CAPABILITY");
  *value = attribute == kCapabilityMajor ? capability / 10 : capability % 10;
  return 0;
}

int cuDeviceGetName(char* name, int size, int /*device*/) {
  return std::snprintf(name, size, "Fake card") > 0 ? 0 : 1;
}
}
// NOLINTEND(readability-identifier-naming)
