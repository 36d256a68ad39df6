#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

namespace kiln::cpu {

inline constexpr std::size_t kCacheLine = 64;

template <class Element, int Lanes>
using Vector [[gnu::vector_size(Lanes * sizeof(Element))]] = Element;

/// One vector register, by the number of floats that it holds.
template <int Lanes>
struct Register {
  using Floats = Vector<float, Lanes>;
  using Words = Vector<uint32_t, Lanes>;
  using Halves = Vector<uint16_t, Lanes>;

  /// Reads `count` values, and leaves zeros in the other lanes.
  [[gnu::always_inline]] void load(const float* from, int64_t count) {
    Floats loaded{};
    std::memcpy(&loaded, from, count * sizeof(float));
    value = loaded;
  }
  [[gnu::always_inline]] void load(const uint16_t* from, int64_t count) {
    Halves loaded{};
    std::memcpy(&loaded, from, count * sizeof(uint16_t));
    widen(loaded, std::make_index_sequence<Lanes>());
  }
  /// GCC 12 makes one instruction of this list, and four of __builtin_convertvector.
  template <std::size_t... Lane>
  [[gnu::always_inline]] void widen(const Halves& bf16, std::index_sequence<Lane...>) {
    value = reinterpret_cast<Floats>(Words{bf16[Lane]...} << 16U);
  }

  [[gnu::always_inline]] void store(float* to, int64_t count) const {
    const Floats stored = value;
    std::memcpy(to, &stored, count * sizeof(float));
  }

  [[gnu::always_inline]] [[nodiscard]] float sum() const {
    if constexpr (Lanes == 4) {
      return (value[0] + value[2]) + (value[1] + value[3]);
    } else {
      std::array<Register<Lanes / 2>, 2> halves;
      std::memcpy(halves.data(), &value, sizeof value);
      return Register<Lanes / 2>{halves[0].value + halves[1].value}.sum();
    }
  }

  Floats value;
};

}  // namespace kiln::cpu
