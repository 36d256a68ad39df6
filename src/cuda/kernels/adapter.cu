// An adapter's thin products in one read of the wide operand x, on the tensor cores of any card.
// The forward pass multiplies its input by Aᵀ. The backward pass multiplies dy by B, and forms dB.
// Both can cast x to FP8 on the way.
//
// A block takes a strip of 512 of one part's columns, and a band of rows, which pass through a ring
// in shared memory. Each warp takes 64 of the columns, and keeps their weights and their rows of dB
// in registers. The warps add their parts of the product in shared memory. A second kernel adds up
// the strips and the bands, in their order.

#include <cuda_pipeline.h>

#include "cuda/kernels/cast.cuh"
#include "cuda/kernels/decode_matmul.cuh"
#include "ops/adapter.h"

namespace kiln::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpCols = 64;
constexpr int kStripCols = kWarps * kWarpCols;
constexpr int kRoundRows = 16;  ///< What a block takes between two barriers.
constexpr int kStages = 3;      ///< A fourth gains nothing.

struct AdapterPart {
  int first_col, cols;
  int first_stacked;  ///< Its first row of B.
  int first_strip, strips;
};

/// The forward pass has one part, whose rank is that of all the stacked adapters.
struct AdapterProblem {
  const bf16 *x, *weight;
  const bf16* low_rank;  ///< The forward pass's product, for dB.
  float* of_strips;      ///< (strips, rows, rank): the parts of the product.
  float* of_bands;       ///< (bands, rows of B, rank): the parts of db.
  CastRef cast;
  AdapterPart parts[BlockRows::kMost];
  int64_t b_size;
  int rows, cols, rank, width, strips, bands;
};

/// `Groups` counts eights of the rank, which is padded to a multiple of 16.
template <int Groups, bool IsBackward>
struct AdapterShared {
  /// The padding spreads the rows that a warp reads at once over the banks.
  Bf16Pack x[kStages][kRoundRows][kStripCols / 8 + 4];
  /// For two rounds in turn, each warp's fp32 part of the product.
  float4 products[2][kWarps][Groups * kWarp];
  Bf16Pack low_rank[IsBackward ? kStages : 1][kRoundRows][IsBackward ? Groups + 1 : 1];
};

/// An 8 × 8 block of bf16, of which lane 4g + t has columns 2t and 2t + 1 of row g.
__device__ uint32_t transposed_block(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// One warp's work. Lane 4g + t has rows g and g + 8 of a round, and in each half of the warp's
/// columns the eight from 8t on. Past the last row or column it has zeros.
template <int Groups, bool IsBackward>
class AdapterWarp {
 public:
  using Shared = AdapterShared<Groups, IsBackward>;

  __device__ AdapterWarp(const AdapterProblem& p, int part)
      : p_(p),
        part_(p.parts[part]),
        shared_(*shared_memory<Shared>()),
        band_(static_cast<int>(blockIdx.x) / p.strips),
        col_((static_cast<int>(blockIdx.x) % p.strips - part_.first_strip) * kStripCols),
        low_rank_(p.low_rank + part * p.rank),
        strip_(p.of_strips + int64_t{blockIdx.x % p.strips} * p.rows * p.rank) {}

  __device__ void run() {
    const auto rounds = static_cast<int>(ceil_div(all_rounds() - band_, p_.bands));
    for (int round = 0; round + 1 < kStages; ++round) fetch(round);
    load_weights();
    const bool casts = p_.cast.by_rows != nullptr;
    const float factor = casts ? p_.cast.scale->factor : 1;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      wait_for_all_but<kStages - 2>();
      __syncthreads();
      fetch(round + kStages - 1);
      if (casts) store_cast(round, factor);
      if (round > 0) store_strip(round - 1);
      const Values values = read(round);
      multiply(values, shared_.products[round % 2][warp()]);
      if constexpr (IsBackward) add_to_db(values, round);
    }
    __syncthreads();
    store_strip(rounds - 1);
    if constexpr (IsBackward) store_band();
    if (casts) p_.cast.report(largest_);
  }

 private:
  static constexpr int kWords = 8;  ///< Of x, that a lane has in each row.

  struct Values {
    Bf16Pack packs[2][2];

    [[nodiscard]] __device__ uint32_t word(int eight, int index) const {
      return packs[eight][index / 4].words[index % 4];
    }
  };

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarp); }
  __device__ static int g() { return lane_index() / 4; }
  __device__ static int t() { return lane_index() % 4; }
  [[nodiscard]] __device__ int all_rounds() const {
    return (p_.rows + kRoundRows - 1) / kRoundRows;
  }
  /// The bands take turns, from the last rows up, since L2 still has those from the kernel before.
  /// A round that this band lacks starts past the end.
  [[nodiscard]] __device__ int first_row(int round) const {
    const int before = round * p_.bands + band_;
    return before < all_rounds() ? (all_rounds() - 1 - before) * kRoundRows : p_.rows;
  }
  /// Within the part.
  [[nodiscard]] __device__ int col_of(int word) const {
    return col_ + warp() * kWarpCols + 8 * t() + word / 4 * 32 + word % 4 * 2;
  }

  /// Calls body(place in the ring, index in x, whether it exists) for the packs that this thread
  /// copies and casts. A warp's lie side by side in one row.
  template <class Body>
  __device__ void for_own_packs(int round, const Body& body) const {
    constexpr int kPacks = kStripCols / 8;
    constexpr int kRowsAtOnce = kWarps * kWarp / kPacks;
    const auto pack = static_cast<int>(threadIdx.x % kPacks);
#pragma unroll
    for (int first = 0; first < kRoundRows; first += kRowsAtOnce) {
      const int in_round = first + static_cast<int>(threadIdx.x / kPacks);
      const int row = first_row(round) + in_round;
      body(shared_.x[round % kStages][in_round][pack],
           int64_t{row} * p_.cols + (part_.first_col + col_ + 8 * pack),
           row < p_.rows && col_ + 8 * pack < part_.cols);
    }
  }

  __device__ static void fetch_pack(const Bf16Pack& to, const bf16* tensor, int64_t at,
                                    bool exists) {
    copy_bytes(shared_address(&to), exists ? tensor + at : tensor, exists ? 16 : 0);
  }

  __device__ void fetch(int round) const {
    for_own_packs(round, [&](const Bf16Pack& to, int64_t at, bool exists) {
      fetch_pack(to, p_.x, at, exists);
    });
    if (const auto i = static_cast<int>(threadIdx.x); IsBackward && i < kRoundRows * Groups) {
      const int row = first_row(round) + i / Groups;
      fetch_pack(shared_.low_rank[round % kStages][i / Groups][i % Groups], low_rank_,
                 int64_t{row} * p_.width + i % Groups * 8,
                 row < p_.rows && i % Groups * 8 < p_.rank);
    }
    __pipeline_commit();
  }

  [[nodiscard]] __device__ Values read(int round) const {
    Values values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values.packs[i / 2][i % 2] = Bf16Pack::load(reinterpret_cast<const bf16*>(
          &shared_.x[round % kStages][i / 2 * 8 + g()][8 * warp() + i % 2 * 4 + t()]));
    }
    return values;
  }

  /// A lies as (rank, columns), and B as (columns, rank).
  __device__ void load_weights() {
#pragma unroll
    for (int i = 0; i < 2 * Groups; ++i) {
      const int col = col_of(i % 2 * 4);
      const int r = i / 2 * 8 + g();
      if (col >= part_.cols || r >= p_.rank) continue;
      const bf16* b = p_.weight + int64_t{part_.first_stacked + col} * p_.rank + r;
      const Bf16Pack a =
          IsBackward ? Bf16Pack{} : Bf16Pack::load(p_.weight + int64_t{r} * p_.cols + col);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        weights_[i % 2 * 4 + j][i / 2] =
            IsBackward
                ? same_bits<uint32_t>(__nv_bfloat162(b[2 * j * p_.rank], b[(2 * j + 1) * p_.rank]))
                : a.words[j];
      }
    }
  }

  __device__ void multiply(const Values& x, float4* results) const {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      float sums[4]{};
#pragma unroll
      for (int word = 0; word < kWords; word += 2) {
        const uint32_t a[4]{x.word(0, word), x.word(1, word), x.word(0, word + 1),
                            x.word(1, word + 1)};
        multiply_add(sums, a, weights_[word][group], weights_[word + 1][group]);
      }
      results[group * kWarp + lane_index()] = {sums[0], sums[1], sums[2], sums[3]};
    }
  }

  /// dBᵀ += low_rankᵀ · dy
  __device__ void add_to_db(const Values& dy, int round) {
    const auto& low_rank = shared_.low_rank[round % kStages];
    uint32_t a[Groups / 2][4];
#pragma unroll
    for (int i = 0; i < 2 * Groups; ++i) {
      a[i / 4][i % 4] =
          transposed_block(low_rank[i / 2 % 2 * 8 + g()][i / 4 * 2 + i % 2].words[t()]);
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const uint32_t upper = transposed_block(dy.word(0, word));
      const uint32_t lower = transposed_block(dy.word(1, word));
#pragma unroll
      for (int i = 0; i < Groups / 2; ++i) multiply_add(db_[word][i], a[i], upper, lower);
    }
  }

  __device__ void store_cast(int round, float factor) {
    for_own_packs(round, [&](const Bf16Pack& from, int64_t at, bool exists) {
      const uint2 codes = to_fp8_pack<IsBackward ? DType::kE5M2 : DType::kE4M3>(
          Bf16Pack::load(reinterpret_cast<const bf16*>(&from)), factor, largest_);
      if (exists) *reinterpret_cast<uint2*>(p_.cast.by_rows + at) = codes;
    });
  }

  /// Each two threads take the two rows of one lane's results.
  __device__ void store_strip(int round) const {
#pragma unroll
    for (int first = 0; first < 2 * Groups * kWarp; first += kWarps * kWarp) {
      const int i = first + static_cast<int>(threadIdx.x);
      const int r = i / 2 / kWarp * 8 + i / 2 % 4 * 2;
      const int row = first_row(round) + i / 2 % kWarp / 4 + i % 2 * 8;
      if (r >= p_.rank || row >= p_.rows) continue;
      float2 sum{};
#pragma unroll
      for (const auto& of_warp : shared_.products[round % 2]) {
        const float2 part = reinterpret_cast<const float2*>(of_warp)[i];
        sum = {sum.x + part.x, sum.y + part.y};
      }
      *reinterpret_cast<float2*>(strip_ + int64_t{row} * p_.rank + r) = sum;
    }
  }

  __device__ void store_band() const {
    float* band = p_.of_bands + band_ * p_.b_size;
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
  Shared& shared_;
  int band_;
  int col_;  ///< The strip's first, within the part.
  const bf16* low_rank_;
  float* strip_;
  uint32_t weights_[kWords][Groups]{};
  float db_[kWords][Groups / 2][4]{};
  float largest_ = 0;
};

/// The blocks that a multiprocessor has registers for.
constexpr int resident_blocks(int groups, bool is_backward) {
  return is_backward && groups > 2 ? 1 : 2;
}

template <int Groups, bool IsBackward>
__global__ void __launch_bounds__(kWarps* kWarp, resident_blocks(Groups, IsBackward))
    adapter_strips_kernel(const __grid_constant__ AdapterProblem p) {
  const int strip = static_cast<int>(blockIdx.x) % p.strips;
  int part = 0;
  while (strip >= p.parts[part].first_strip + p.parts[part].strips) ++part;
  await_previous_kernel();
  AdapterWarp<Groups, IsBackward>(p, part).run();
}

/// `Lanes` threads for each four elements of db, which have the longest sums, and then one for each
/// four of the product. Several lanes take the bands in turns, and fill whole warps, since the size
/// of db is a multiple of 64.
template <int Lanes>
__global__ void adapter_sums_kernel(const __grid_constant__ AdapterProblem p, GradRef db,
                                    bf16* product, float factor) {
  const auto sum_of = [factor](const float* first, int count, int64_t stride) {
    Floats<4> sum{};
#pragma unroll 16
    for (int i = 0; i < count; ++i) sum += Pack<float, 4>::load(first + i * stride).floats();
#pragma unroll
    for (float& value : sum.at) value *= factor;
    return sum;
  };
  await_previous_kernel();
  const int64_t at = 4 * thread_index() - Lanes * p.b_size;
  if (at < 0) {
    const int64_t index = thread_index() / Lanes * 4;
    const int band = lane_index() % Lanes;
    Floats<4> sum = sum_of(p.of_bands + band * p.b_size + index,
                           (p.bands - band + Lanes - 1) / Lanes, Lanes * p.b_size);
#pragma unroll
    for (float& value : sum.at) value = warp_reduce<Add, Lanes>(value);
    if (band == 0) db.put(index, sum);
  } else if (at < int64_t{p.rows} * p.width) {
    const auto col = static_cast<int>(at % p.width);
    const AdapterPart& part = p.parts[col / p.rank];
    const float* first =
        p.of_strips + (int64_t{part.first_strip} * p.rows + at / p.width) * p.rank + col % p.rank;
    Pack<bf16, 4>::of(sum_of(first, part.strips, int64_t{p.rows} * p.rank)).store(product + at);
  }
}

bool can_cast(const Fp8Tensor& cast, DType format) {
  return !cast || (all_aligned(cast.rows) && cast.rows.dtype() == format);
}

/// `places` has the columns of x that each part takes.
AdapterProblem problem_of(const Tensor& x, const Tensor& weight, const Tensor& product,
                          const BlockRows& places, const Fp8Tensor& cast) {
  AdapterProblem p{};
  p.x = x.as<bf16>();
  p.weight = weight.as<bf16>();
  p.cast = CastRef::of(cast, x);
  p.rows = static_cast<int>(x.rows());
  p.cols = static_cast<int>(x.cols());
  p.width = static_cast<int>(product.cols());
  p.rank = static_cast<int>(p.width / places.count);
  for (int i = 0, stacked = 0; i < places.count; ++i) {
    const auto cols = static_cast<int>(places.rows[i].count);
    p.parts[i] = {static_cast<int>(places.rows[i].first), cols, stacked, p.strips,
                  static_cast<int>(ceil_div(cols, kStripCols))};
    stacked += cols;
    p.strips += p.parts[i].strips;
  }
  return p;
}

template <int Groups, bool IsBackward>
bool run_strips(const Launch& launch, AdapterProblem p, const Tensor& product, GradRef db = {},
                float factor = 1) {
  constexpr int kSumThreads = 128;
  constexpr int kSumLanes = 8;
  constexpr int64_t kSharedBytes = sizeof(AdapterShared<Groups, IsBackward>);
  if (kSharedBytes > launch.shared_limit()) return false;
  const int most_bands =
      std::max(resident_blocks(Groups, IsBackward) * launch.multiprocessors() / p.strips, 1);
  const int64_t rounds = ceil_div(p.rows, kRoundRows);
  p.bands = static_cast<int>(ceil_div(rounds, ceil_div(rounds, most_bands)));
  p.of_strips = launch.scratch<float>(int64_t{p.strips} * p.rows * p.rank);
  if (IsBackward) p.of_bands = launch.scratch<float>(p.bands * p.b_size);
  launch(adapter_strips_kernel<Groups, IsBackward>,
         {int64_t{p.strips} * p.bands, kWarps * kWarp, kSharedBytes, Start::kEarly}, p);
  // A thread has 16 loads under way, so a longer sum waits for memory several times.
  const int lanes = p.bands > 32 ? kSumLanes : 1;
  const int64_t threads = (lanes * p.b_size + product.size()) / 4;
  launch(lanes > 1 ? adapter_sums_kernel<kSumLanes> : adapter_sums_kernel<1>,
         {ceil_div(threads, kSumThreads), kSumThreads, 0, Start::kEarly}, p, db, product.as<bf16>(),
         factor);
  return true;
}

bool forward(Launch& launch, const AdapterForward& op) {
  if (op.x.dtype() != DType::kBF16 || op.a.rows() > 48 ||
      !rows_are_packed(op.x, op.a, op.low_rank) || !can_cast(op.cast, DType::kE4M3))
    return false;
  const AdapterProblem p = problem_of(op.x, op.a, op.low_rank, {{{0, op.x.cols()}}, 1}, op.cast);
  if (p.rank <= 16) return run_strips<2, false>(launch, p, op.low_rank);
  return p.rank <= 32 ? run_strips<4, false>(launch, p, op.low_rank)
                      : run_strips<6, false>(launch, p, op.low_rank);
}

bool backward(Launch& launch, const AdapterBackward& op) {
  const auto is_in_packs = [](const Span& cols) { return (cols.first | cols.count) % 8 == 0; };
  // The strips cover only the outputs that have an adapter.
  const bool covers_cast = !op.cast || op.b.rows() == op.dy.cols();
  if (op.dy.dtype() != DType::kBF16 || op.b.cols() > 32 || !rows_are_packed(op.b) ||
      !rows_are_packed(op.dy, op.low_rank, op.dlow_rank, op.db) ||
      !std::ranges::all_of(op.places.rows, is_in_packs) || !covers_cast ||
      !can_cast(op.cast, DType::kE5M2))
    return false;
  AdapterProblem p = problem_of(op.dy, op.b, op.dlow_rank, op.places, op.cast);
  p.low_rank = op.low_rank.as<bf16>();
  p.b_size = op.b.size();
  const GradRef db = GradRef::of(op.db, op.accumulate);
  return p.rank <= 16 ? run_strips<2, true>(launch, p, op.dlow_rank, db, op.factor)
                      : run_strips<4, true>(launch, p, op.dlow_rank, db, op.factor);
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("one_pass", forward, {"rows", "scale", "amax", "in order"}),
       variant("one_pass", backward,
               {"places", "factor", "accumulate", "rows", "scale", "amax", "in order"})});
});

}  // namespace
}  // namespace kiln::cuda
