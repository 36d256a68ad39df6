#pragma once

// Hopper's warpgroup matmul. Four warps compute 64 rows together, 16 each, and one instruction
// covers 16 of the inner dimension. Of each 8 columns, lane l holds columns 2(l mod 4) and the
// next, in row l/4 and then in row l/4 + 8.

#include "cuda/hopper/async.cuh"

namespace kiln::cuda::hopper {

/// Describes the part of a swizzled tile that inner step `step` reads. An operand with its inner
/// dimension down the columns may be several 64 × 64 tiles in a row.
template <Inner Layout>
__device__ uint64_t operand(uint32_t tile, int step) {
  constexpr uint32_t kStepBytes =
      Layout == Inner::kAlongRows ? 2 * kInnerStep : kInnerStep * kRowBytes;
  constexpr uint32_t kNextTile = SharedTile<kTileCols>::kBytes;
  constexpr uint32_t kSwizzle128 = 1U << 30U;
  // Written as a sum of 32 bits, each further step costs one addition.
  const uint32_t low = (tile & 0x3ffffU) / 16 + (kNextTile / 16 << 16U) + step * (kStepBytes / 16);
  return same_bits<uint64_t>(uint2{low, kSwizzle128 | kSwizzleBytes / 16});
}

/// Comes before matmuls whose registers other instructions have touched.
__device__ inline void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_matmuls() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// Waits for all but the latest `Pending` committed groups.
template <int Pending>
__device__ void wait_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving uses of these registers across this point.
template <int N>
__device__ void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}
template <int N>
__device__ void pin(uint32_t (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

#define KILN_4(d, i) "+f"((d)[i]), "+f"((d)[(i) + 1]), "+f"((d)[(i) + 2]), "+f"((d)[(i) + 3])
#define KILN_16(d, i) KILN_4(d, i), KILN_4(d, (i) + 4), KILN_4(d, (i) + 8), KILN_4(d, (i) + 12)
#define KILN_32(d, i) KILN_16(d, i), KILN_16(d, (i) + 16)

// The same registers, as an instruction names them.
#define KILN_FIRST_32                                                      \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KILN_FIRST_64                                                                  \
  KILN_FIRST_32                                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KILN_FIRST_96                                                                  \
  KILN_FIRST_64                                                                        \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

#define KILN_FIRST_128                                                                         \
  KILN_FIRST_96                                                                                \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, "   \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"

#define KILN_MATMUL_256(shape_and_types, layouts)                                \
  asm volatile(                                                                  \
      "{ .reg .pred add; setp.ne.b32 add, %130, 0;"                              \
      "wgmma.mma_async.sync.aligned.m64n256" shape_and_types " {" KILN_FIRST_128 \
      "}, %128, %129, add, 1, 1" layouts "; }"                                   \
      : KILN_32(d, 0), KILN_32(d, 32), KILN_32(d, 64), KILN_32(d, 96)            \
      : "l"(a), "l"(b), "r"(static_cast<int>(add)), "n"(static_cast<int>(LayoutB)))

#define KILN_MATMUL_192(shape_and_types, layouts)                               \
  asm volatile(                                                                 \
      "{ .reg .pred add; setp.ne.b32 add, %98, 0;"                              \
      "wgmma.mma_async.sync.aligned.m64n192" shape_and_types " {" KILN_FIRST_96 \
      "}, %96, %97, add, 1, 1" layouts "; }"                                    \
      : KILN_32(d, 0), KILN_32(d, 32), KILN_32(d, 64)                           \
      : "l"(a), "l"(b), "r"(static_cast<int>(add)), "n"(static_cast<int>(LayoutB)))

/// d (64 × 192) = a · b, plus d if `add`. Both operands are in shared memory. If a is FP8, b is
/// E4M3 along its rows, and a step's 32 bytes cover 32 of the inner dimension.
template <Inner LayoutB, DType FormatA>
__device__ void matmul(float (&d)[96], uint64_t a, uint64_t b, bool add) {
  if constexpr (FormatA == DType::kBF16) KILN_MATMUL_192("k16.f32.bf16.bf16", ", 0, %99");
  if constexpr (FormatA == DType::kE4M3) KILN_MATMUL_192("k32.f32.e4m3.e4m3", "");
  if constexpr (FormatA == DType::kE5M2) KILN_MATMUL_192("k32.f32.e5m2.e4m3", "");
}

/// `matmul` for 256 columns.
template <Inner LayoutB, DType FormatA>
__device__ void matmul(float (&d)[128], uint64_t a, uint64_t b, bool add) {
  if constexpr (FormatA == DType::kBF16) KILN_MATMUL_256("k16.f32.bf16.bf16", ", 0, %131");
  if constexpr (FormatA == DType::kE4M3) KILN_MATMUL_256("k32.f32.e4m3.e4m3", "");
  if constexpr (FormatA == DType::kE5M2) KILN_MATMUL_256("k32.f32.e5m2.e4m3", "");
}

/// d (64 × 64, or 64 × 128) = a · b, plus d if `add`. `a` is four registers of bf16 pairs, laid out
/// like d.
template <Inner LayoutB, int N>
__device__ void matmul(float (&d)[N], const uint32_t* a, uint64_t b, bool add) {
  if constexpr (N == 32) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %37, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" KILN_FIRST_32
        "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }"
        : KILN_32(d, 0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(add)),
          "n"(static_cast<int>(LayoutB)));
  } else {
    static_assert(N == 64);
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %69, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" KILN_FIRST_64
        "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70; }"
        : KILN_32(d, 0), KILN_32(d, 32)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(add)),
          "n"(static_cast<int>(LayoutB)));
  }
}

/// A matmul with both operands in shared memory, where they lie alike.
template <Inner Layout, int N>
__device__ void matmul_shared(float (&d)[N], uint64_t a, uint64_t b, bool add) {
  if constexpr (N == 32) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %34, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" KILN_FIRST_32
        "}, %32, %33, add, 1, 1, %35, %35; }"
        : KILN_32(d, 0)
        : "l"(a), "l"(b), "r"(static_cast<int>(add)), "n"(static_cast<int>(Layout)));
  } else {
    static_assert(N == 64);
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %66, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" KILN_FIRST_64
        "}, %64, %65, add, 1, 1, %67, %67; }"
        : KILN_32(d, 0), KILN_32(d, 32)
        : "l"(a), "l"(b), "r"(static_cast<int>(add)), "n"(static_cast<int>(Layout)));
  }
}

#define KILN_MATMUL_128(shape_and_types, layouts)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128" shape_and_types " {" KILN_FIRST_64 \
               "}, %64, %65, 1, 1, 1" layouts ";"                                        \
               : KILN_32(d, 0), KILN_32(d, 32)                                           \
               : "l"(a), "l"(b), "n"(static_cast<int>(LayoutA)), "n"(static_cast<int>(LayoutB)))

/// d (64 × 128) += a · b, with both operands in shared memory. FP8 is as for 192 columns.
template <Inner LayoutA, Inner LayoutB, DType FormatA>
__device__ void add_matmul(float (&d)[64], uint64_t a, uint64_t b) {
  if constexpr (FormatA == DType::kBF16) KILN_MATMUL_128("k16.f32.bf16.bf16", ", %66, %67");
  if constexpr (FormatA == DType::kE4M3) KILN_MATMUL_128("k32.f32.e4m3.e4m3", "");
  if constexpr (FormatA == DType::kE5M2) KILN_MATMUL_128("k32.f32.e5m2.e4m3", "");
}

#undef KILN_MATMUL_128
#undef KILN_MATMUL_192
#undef KILN_MATMUL_256
#undef KILN_FIRST_128
#undef KILN_FIRST_96
#undef KILN_FIRST_64
#undef KILN_FIRST_32
#undef KILN_4
#undef KILN_16
#undef KILN_32

}  // namespace kiln::cuda::hopper
