#include "core/host_tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <new>
#include <optional>

#include "core/check.h"
#include "core/log.h"

namespace kiln {
namespace {

std::shared_ptr<void> zeroed_memory(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const auto size = static_cast<std::size_t>(bytes);
  if (bytes < kHugePage) {
    constexpr std::align_val_t kAligned{kAlignment};
    return {std::memset(::operator new(size, kAligned), 0, size),
            [](void* data) { ::operator delete(data, kAligned); }};
  }
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("cannot allocate {} of host memory", format_bytes(bytes));
  madvise(data, size, MADV_HUGEPAGE);  // Only a hint: matmuls and AdamW miss the TLB less.
  return {data, [size](void* mapped) { munmap(mapped, size); }};
}

std::optional<int64_t> number_after(std::string_view key, const char* path) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> number) return number;
  }
  return std::nullopt;
}

}  // namespace

Tensor host_tensor(const Shape& shape, DType dtype) {
  const std::shared_ptr<void> memory = zeroed_memory(shape.size() * size_of(dtype));
  return {memory.get(), shape, dtype, memory};
}

void convert_on_host(const Tensor& from, const Tensor& to) {
  const int64_t count = from.size();
  const bool same_dtype = from.dtype() == to.dtype();
  if (to.size() != count || (!same_dtype && !(is_real(from.dtype()) && is_real(to.dtype())))) {
    fail("cannot convert {} {} to {} {}", to_string(from.dtype()), to_string(from.shape()),
         to_string(to.dtype()), to_string(to.shape()));
  }
  if (same_dtype) {
    std::memmove(to.data(), from.data(), from.bytes());
  } else if (to.dtype() == DType::kBF16) {
    const auto* wide = from.as<float>();
    auto* narrow = to.as<uint16_t>();
#pragma omp parallel for if (count > 65536)
    for (int64_t i = 0; i < count; ++i) narrow[i] = to_bf16(wide[i]);
  } else {
    const auto* narrow = from.as<uint16_t>();
    auto* wide = to.as<float>();
#pragma omp parallel for if (count > 65536)
    for (int64_t i = 0; i < count; ++i) wide[i] = from_bf16(narrow[i]);
  }
}

Tensor with_dtype(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor converted = host_tensor(tensor.shape(), dtype);
  convert_on_host(tensor, converted);
  return converted;
}

bool is_all_finite(const Tensor& tensor) {
  constexpr uint32_t kExponent = 0x7f800000U;
  const auto* values = tensor.as<float>();
  const int64_t count = tensor.size();
  uint32_t any = 0;
#pragma omp parallel for reduction(| : any) if (count > 65536)
  for (int64_t i = 0; i < count; ++i)
    any |= (same_bits<uint32_t>(values[i]) & kExponent) == kExponent ? 1U : 0U;
  return any == 0;
}

int64_t free_host_memory() {
  const int64_t all = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t machine =
      1024 * number_after("MemAvailable:", "/proc/meminfo").value_or(all / 1024);
  int64_t limit = 0;
  if (!(std::ifstream("/sys/fs/cgroup/memory.max") >> limit)) return machine;
  return std::min(machine, limit - number_after("anon", "/sys/fs/cgroup/memory.stat").value_or(0));
}

Tensor transposed(const Tensor& matrix) {
  constexpr int64_t kStrip = 16;  // One cache line of each output row at a time.
  const int64_t rows = matrix.rows();
  const int64_t cols = matrix.cols();
  Tensor result = host_tensor({cols, rows});
  const auto* from = matrix.as<float>();
  auto* to = result.as<float>();
#pragma omp parallel for if (rows * cols > 65536)
  for (int64_t first = 0; first < rows; first += kStrip) {
    for (int64_t c = 0; c < cols; ++c) {
      for (int64_t r = first; r < std::min(first + kStrip, rows); ++r) {
        to[c * rows + r] = from[r * cols + c];
      }
    }
  }
  return result;
}

}  // namespace kiln
