// An adapter's backward pass, in one read of dy, on the tensor cores of any card.
//
// A block takes a strip of 512 of one part's columns, and a band of rows. Each warp takes 64 of the
// columns straight into registers, and keeps their rows of dB there. The warps add their parts of
// dlow_rank in shared memory. A second kernel adds up the strips and the bands, in their order.

#include "cuda/kernels/cast.cuh"
#include "cuda/kernels/decode_matmul.cuh"
#include "ops/adapter.h"

namespace kiln::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpCols = 64;
constexpr int kStripCols = kWarps * kWarpCols;
constexpr int kRoundRows = 16;  ///< What a block takes between two barriers.
constexpr int kLargestRank = 32;

struct AdapterPart {
  int first_col, cols;
  int first_stacked;  ///< Its first row of B.
  int first_strip, strips;
};

struct AdapterProblem {
  const bf16 *dy, *low_rank, *b;
  float* of_strips;  ///< (strips, rows, rank): the parts of dlow_rank.
  float* of_bands;   ///< (bands, rows of B, rank): the parts of db.
  CastRef cast;
  AdapterPart parts[BlockRows::kMost];
  int64_t rows, band_rows, b_size;
  int cols, rank, width, strips, bands;
};

/// An 8 × 8 block of bf16, of which lane 4g + t has columns 2t and 2t + 1 of row g.
__device__ uint32_t transposed_block(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// One warp's work. `Groups` counts eights of the rank, which is padded to a multiple of 16. Lane
/// 4g + t has rows g and g + 8 of a round, and in each half of the warp's columns the eight from 8t
/// on. Past the last row or column it repeats that one, which then meets zeros.
template <int Groups, bool Casts>
class AdapterWarp {
 public:
  /// For two rounds in turn, each warp's fp32 results for dlow_rank.
  using Exchange = float4[2][kWarps][Groups * kWarp];

  __device__ AdapterWarp(const AdapterProblem& p, int part)
      : p_(p),
        part_(p.parts[part]),
        first_row_(blockIdx.x / p.strips * p.band_rows),
        rows_(static_cast<int>(min(p.band_rows, p.rows - first_row_))),
        col_((static_cast<int>(blockIdx.x) % p.strips - part_.first_strip) * kStripCols +
             static_cast<int>(threadIdx.x / kWarp) * kWarpCols + 8 * t()),
        low_rank_(p.low_rank + first_row_ * p.width + part * p.rank + 2 * t()),
        strip_(p.of_strips + (blockIdx.x % p.strips * p.rows + first_row_) * p.rank) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      starts_[half] = first_row_ * p.cols + part_.first_col + min(col_of(4 * half), part_.cols - 8);
  }

  __device__ void run() {
    auto& exchange = *shared_memory<Exchange>();
    Round next = load(0);
    load_b();
    const float factor = Casts ? p_.cast.scale->factor : 1;
#pragma unroll 1
    for (int row = 0; row < rows_; row += kRoundRows) {
      const Round round = next;
      next = load(row + kRoundRows);
      auto& parts = exchange[row / kRoundRows % 2];
      multiply_by_b(round, parts[threadIdx.x / kWarp]);
      add_to_db(round);
      if constexpr (Casts) store_cast(round, row, factor);
      __syncthreads();
      store_strip(parts, row);
    }
    store_band();
    if constexpr (Casts) p_.cast.report(largest_);
  }

 private:
  static constexpr int kWords = 8;  ///< Of dy, that a lane has in each row.

  struct Round {
    Bf16Pack dy[2][2];
    uint32_t low_rank[2][Groups];

    [[nodiscard]] __device__ uint32_t word(int eight, int index) const {
      return dy[eight][index / 4].words[index % 4];
    }
  };

  __device__ static int g() { return lane_index() / 4; }
  __device__ static int t() { return lane_index() % 4; }
  /// Within the part.
  [[nodiscard]] __device__ int col_of(int word) const {
    return col_ + word / 4 * 32 + word % 4 * 2;
  }
  [[nodiscard]] __device__ int64_t offset_of(int row) const {
    return int64_t{min(row, rows_ - 1)} * p_.cols;
  }

  [[nodiscard]] __device__ Round load(int first) const {
    Round round{};
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      const int row = first + 8 * eight + g();
#pragma unroll
      for (int half = 0; half < 2; ++half)
        round.dy[eight][half] = Bf16Pack::load(p_.dy + starts_[half] + offset_of(row));
      const bf16* low_rank = low_rank_ + int64_t{row} * p_.width;
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        if (row < rows_ && 8 * group < p_.rank)
          round.low_rank[eight][group] = Pack<bf16, 2>::load(low_rank + 8 * group).words[0];
      }
    }
    return round;
  }

  __device__ void load_b() {
#pragma unroll
    for (int i = 0; i < kWords * Groups; ++i) {
      const int col = col_of(i / Groups);
      const int r = i % Groups * 8 + g();
      const bf16* at = p_.b + int64_t{part_.first_stacked + col} * p_.rank + r;
      b_[i / Groups][i % Groups] = col < part_.cols && r < p_.rank
                                       ? same_bits<uint32_t>(__nv_bfloat162(at[0], at[p_.rank]))
                                       : 0;
    }
  }

  __device__ void multiply_by_b(const Round& round, float4* results) const {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      float sums[4]{};
#pragma unroll
      for (int word = 0; word < kWords; word += 2) {
        const uint32_t a[4]{round.word(0, word), round.word(1, word), round.word(0, word + 1),
                            round.word(1, word + 1)};
        multiply_add(sums, a, b_[word][group], b_[word + 1][group]);
      }
      results[group * kWarp + lane_index()] = {sums[0], sums[1], sums[2], sums[3]};
    }
  }

  /// dBᵀ += low_rankᵀ · dy
  __device__ void add_to_db(const Round& round) {
    uint32_t a[Groups / 2][4];
#pragma unroll
    for (int i = 0; i < 2 * Groups; ++i)
      a[i / 4][i % 4] = transposed_block(round.low_rank[i / 2 % 2][i / 4 * 2 + i % 2]);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const uint32_t upper = transposed_block(round.word(0, word));
      const uint32_t lower = transposed_block(round.word(1, word));
#pragma unroll
      for (int i = 0; i < Groups / 2; ++i) multiply_add(db_[word][i], a[i], upper, lower);
    }
  }

  __device__ void store_cast(const Round& round, int first, float factor) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint8_t* to = p_.cast.by_rows + starts_[i % 2] + offset_of(first + i / 2 * 8 + g());
      *reinterpret_cast<uint2*>(to) =
          to_fp8_pack<DType::kE5M2>(round.dy[i / 2][i % 2], factor, largest_);
    }
  }

  /// Each two threads take the two rows of one lane's results.
  __device__ void store_strip(const float4 (&parts)[kWarps][Groups * kWarp], int first) const {
    const auto lane = static_cast<int>(threadIdx.x / 2);
    const int r = lane / kWarp * 8 + lane % 4 * 2;
    const int row = first + lane % kWarp / 4 + static_cast<int>(threadIdx.x % 2) * 8;
    if (r >= p_.rank || row >= rows_) return;
    float2 sum{};
#pragma unroll
    for (const auto& of_warp : parts) {
      const float2 part = reinterpret_cast<const float2*>(of_warp)[threadIdx.x];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    *reinterpret_cast<float2*>(strip_ + int64_t{row} * p_.rank + r) = sum;
  }

  __device__ void store_band() const {
    float* band = p_.of_bands + blockIdx.x / p_.strips * p_.b_size;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (int i = 0; i < 2 * Groups; ++i) {
        const int col = col_of(word) + i % 2;
        const int r = i / 2 * 8 + g();
        if (col < part_.cols && r < p_.rank)
          band[int64_t{part_.first_stacked + col} * p_.rank + r] = db_[word][i / 4][i % 4];
      }
    }
  }

  const AdapterProblem& p_;
  AdapterPart part_;
  int64_t first_row_;
  int rows_, col_;
  const bf16* low_rank_;
  float* strip_;
  int64_t starts_[2]{};  ///< Where the lane's two packs lie in the band's first row.
  uint32_t b_[kWords][Groups]{};
  float db_[kWords][Groups / 2][4]{};
  float largest_ = 0;
};

/// The blocks that a multiprocessor has registers for.
constexpr int resident_blocks(int rank) { return rank <= 16 ? 2 : 1; }

template <int Groups, bool Casts>
__global__ void __launch_bounds__(kWarps* kWarp, resident_blocks(8 * Groups))
    adapter_strips_kernel(const __grid_constant__ AdapterProblem p) {
  const int strip = static_cast<int>(blockIdx.x) % p.strips;
  int part = 0;
  while (strip >= p.parts[part].first_strip + p.parts[part].strips) ++part;
  await_previous_kernel();
  AdapterWarp<Groups, Casts>(p, part).run();
}

/// A thread for each four elements of db, which have the longest sums, and then of dlow_rank.
__global__ void adapter_sums_kernel(const __grid_constant__ AdapterProblem p, GradRef db,
                                    bf16* dlow_rank, float factor) {
  const auto sum_of = [factor](const float* first, int count, int64_t stride) {
    Floats<4> sum{};
#pragma unroll 16
    for (int i = 0; i < count; ++i) sum += Pack<float, 4>::load(first + i * stride).floats();
#pragma unroll
    for (float& value : sum.at) value *= factor;
    return sum;
  };
  await_previous_kernel();
  const int64_t index = 4 * thread_index();
  if (index < p.b_size) {
    db.put(index, sum_of(p.of_bands + index, p.bands, p.b_size));
  } else if (const int64_t at = index - p.b_size; at < p.rows * p.width) {
    const auto col = static_cast<int>(at % p.width);
    const AdapterPart& part = p.parts[col / p.rank];
    const float* first =
        p.of_strips + (part.first_strip * p.rows + at / p.width) * p.rank + col % p.rank;
    Pack<bf16, 4>::of(sum_of(first, part.strips, p.rows * p.rank)).store(dlow_rank + at);
  }
}

bool suits_strips(const AdapterBackward& op) {
  const auto is_in_packs = [](const Span& cols) { return (cols.first | cols.count) % 8 == 0; };
  // The strips cover only the outputs that have an adapter.
  const bool can_cast = !op.cast || (op.b.rows() == op.dy.cols() && all_aligned(op.cast.rows) &&
                                     op.cast.rows.dtype() == DType::kE5M2);
  return op.dy.dtype() == DType::kBF16 && op.b.cols() <= kLargestRank && rows_are_packed(op.b) &&
         rows_are_packed(op.dy, op.low_rank, op.dlow_rank, op.db) &&
         std::ranges::all_of(op.places.rows, is_in_packs) && can_cast;
}

AdapterProblem problem_of(const Launch& launch, const AdapterBackward& op) {
  AdapterProblem p{};
  p.dy = op.dy.as<bf16>();
  p.low_rank = op.low_rank.as<bf16>();
  p.b = op.b.as<bf16>();
  p.cast = CastRef::of(op.cast, op.dy);
  p.rows = op.dy.rows();
  p.cols = static_cast<int>(op.dy.cols());
  p.b_size = op.b.size();
  p.rank = static_cast<int>(op.b.cols());
  p.width = static_cast<int>(op.low_rank.cols());
  for (int i = 0, stacked = 0; i < op.places.count; ++i) {
    const auto cols = static_cast<int>(op.places.rows[i].count);
    p.parts[i] = {static_cast<int>(op.places.rows[i].first), cols, stacked, p.strips,
                  static_cast<int>(ceil_div(cols, kStripCols))};
    stacked += cols;
    p.strips += p.parts[i].strips;
  }
  const int most_bands = std::max(resident_blocks(p.rank) * launch.multiprocessors() / p.strips, 1);
  p.band_rows = round_up(ceil_div(p.rows, most_bands), kRoundRows);
  p.bands = static_cast<int>(ceil_div(p.rows, p.band_rows));
  p.of_strips = launch.scratch<float>(p.strips * p.rows * p.rank);
  p.of_bands = launch.scratch<float>(p.bands * p.b_size);
  return p;
}

template <int Groups>
void launch_strips(const Launch& launch, const AdapterProblem& p) {
  launch(p.cast.by_rows != nullptr ? adapter_strips_kernel<Groups, true>
                                   : adapter_strips_kernel<Groups, false>,
         {int64_t{p.strips} * p.bands, kWarps * kWarp,
          sizeof(typename AdapterWarp<Groups, false>::Exchange), Start::kEarly},
         p);
}

bool in_one_pass(Launch& launch, const AdapterBackward& op) {
  constexpr int kSumThreads = 128;
  if (!suits_strips(op)) return false;
  const AdapterProblem p = problem_of(launch, op);
  p.rank <= 16 ? launch_strips<2>(launch, p) : launch_strips<4>(launch, p);
  launch(
      adapter_sums_kernel,
      {ceil_div((p.b_size + op.dlow_rank.size()) / 4, kSumThreads), kSumThreads, 0, Start::kEarly},
      p, GradRef::of(op.db, op.accumulate), op.dlow_rank.as<bf16>(), op.factor);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("one_pass", in_one_pass,
               {"places", "factor", "accumulate", "rows", "scale", "amax", "in order"})});
});

}  // namespace
}  // namespace kiln::cuda
