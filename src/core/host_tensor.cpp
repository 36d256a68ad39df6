#include "core/host_tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <new>
#include <optional>

#include "core/check.h"
#include "core/format_bytes.h"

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

template <class From, class Function>
void map_on_host(const Tensor& from, const Tensor& to, const Function& function) {
  const int64_t count = from.size();
  const auto* in = from.as<From>();
  auto* out = to.as<decltype(function(From{}))>();
#pragma omp parallel for if (count > 65536)
  for (int64_t i = 0; i < count; ++i) out[i] = function(in[i]);
}

template <class Bits>
bool any_has_bits(const Tensor& tensor, Bits bits) {
  const auto* bytes = static_cast<const char*>(tensor.data());
  const int64_t count = tensor.size();
  uint32_t any = 0;
#pragma omp parallel for reduction(| : any) if (count > 65536)
  for (int64_t i = 0; i < count; ++i) {
    Bits value = 0;
    std::memcpy(&value, bytes + i * sizeof(Bits), sizeof(Bits));
    any |= (value & bits) == bits ? 1U : 0U;
  }
  return any != 0;
}

}  // namespace

Tensor host_tensor(const Shape& shape, DType dtype) {
  const std::shared_ptr<void> memory = zeroed_memory(shape.size() * size_of(dtype));
  return {memory.get(), shape, dtype, memory};
}

void convert_on_host(const Tensor& from, const Tensor& to) {
  const bool same_dtype = from.dtype() == to.dtype();
  const bool narrows = from.dtype() == DType::kF32 && is_real(to.dtype());
  const bool widens = to.dtype() == DType::kF32 && is_real(from.dtype());
  if (to.size() != from.size() || !(same_dtype || narrows || widens)) {
    fail("cannot convert {} {} to {} {}", to_string(from.dtype()), to_string(from.shape()),
         to_string(to.dtype()), to_string(to.shape()));
  }
  const Fp8Format format = Fp8Format::of(narrows ? to.dtype() : from.dtype());
  if (same_dtype) {
    std::memmove(to.data(), from.data(), from.bytes());
  } else if (to.dtype() == DType::kBF16) {
    map_on_host<float>(from, to, [](float value) { return to_bf16(value); });
  } else if (from.dtype() == DType::kBF16) {
    map_on_host<uint16_t>(from, to, [](uint16_t bits) { return from_bf16(bits); });
  } else if (narrows) {
    map_on_host<float>(from, to, [format](float value) { return format.encode(value); });
  } else {
    std::array<float, 256> values{};
    for (uint8_t code = 0; float& value : values) value = format.decode(code++);
    map_on_host<uint8_t>(from, to, [&values](uint8_t code) { return values.at(code); });
  }
}

Tensor with_dtype(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor converted = host_tensor(tensor.shape(), dtype);
  convert_on_host(tensor, converted);
  return converted;
}

bool is_all_finite(const Tensor& tensor) {
  // A value is not finite if all bits of its exponent are set.
  return tensor.dtype() == DType::kBF16 ? !any_has_bits<uint16_t>(tensor, 0x7f80U)
                                        : !any_has_bits<uint32_t>(tensor, 0x7f800000U);
}

int64_t free_host_memory() {
  const int64_t all = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const int64_t machine =
      1024 * number_after("MemAvailable:", "/proc/meminfo").value_or(all / 1024);
  int64_t limit = 0;
  if (!(std::ifstream("/sys/fs/cgroup/memory.max") >> limit)) return machine;
  return std::min(machine, limit - number_after("anon", "/sys/fs/cgroup/memory.stat").value_or(0));
}

Tensor plus(const Tensor& tensor, float offset) {
  Tensor sum = host_tensor(tensor.shape());
  convert_on_host(tensor, sum);
  for (float& value : elements<float>(sum)) value += offset;
  return sum;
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
