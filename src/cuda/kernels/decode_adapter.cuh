// LoRA within a decoding matmul. A kernel of its own would take as long as the matmul does. So the
// first blocks of the grid form x · aᵀ while the others multiply by the base, and those add the
// adapter's term last. Blocks start in their order, so none waits for one that cannot start.
#pragma once

#include "cuda/kernels/weight_ring.cuh"
#include "ops/decode.h"

namespace kiln::cuda {

/// A row of B: its values stand for the columns from `first` to `end`, and the others are zeros.
struct AdapterRow {
  const bf16* values = nullptr;
  int first = 0, end = 0;

  /// From a column that is a multiple of 8.
  [[nodiscard]] __device__ Bf16Pack pack_at(int column) const {
    constexpr int kW = kPackWidth<bf16>;
    if ((end - first) % kW == 0)
      return column >= first && column < end ? Bf16Pack::load(values + (column - first))
                                             : Bf16Pack{};
    Floats<kW> some{};
#pragma unroll
    for (int i = 0; i < kW; ++i) {
      if (column + i >= first && column + i < end) some[i] = values[column + i - first];
    }
    return Bf16Pack::of(some);
  }
};

/// An op's adapter, as its kernel takes it. With none, `blocks` is 0.
struct AdapterProblem {
  WeightRows a{};
  int blocks = 0;  ///< The first blocks of the grid, which form x · aᵀ.
  int packs = 0;   ///< Of a row of that product, which is padded with zeros.
  int rows = 0;
  const bf16* b = nullptr;
  int rank = 0;
  struct {
    int first, count;
  } parts[BlockRows::kMost]{};
  float scale = 1;
  const int32_t *adapters = nullptr, *owners = nullptr;
  uint4* mailbox = nullptr;

  /// Each of `row_groups` takes blocks of its own.
  static AdapterProblem of(const Launch& launch, const DecodeMatmul& op, int64_t row_groups) {
    const DecodeAdapter& adapter = op.adapter;
    if (!adapter) return {};
    AdapterProblem p{.a = WeightRows::of(adapter.a, {}, op.x.cols(), false, 1),
                     .packs = static_cast<int>(ceil_div(adapter.a.rows(), kPackWidth<bf16>)),
                     .rows = static_cast<int>(op.x.rows()),
                     .b = adapter.b.as<bf16>(),
                     .rank = static_cast<int>(adapter.b.cols()),
                     .parts = {{0, static_cast<int>(op.outputs())}},
                     .scale = adapter.scale,
                     .adapters = adapter.adapters.as<int32_t>(),
                     .owners = adapter.owners.as<int32_t>(),
                     .mailbox = static_cast<uint4*>(launch.gpu().mailbox().data())};
    for (int i = 0; i < adapter.places.count; ++i)
      p.parts[i] = {static_cast<int>(adapter.places.rows[i].first),
                    static_cast<int>(adapter.places.rows[i].count)};
    // The other blocks wait for these, so each takes little. The others lose at most a few places.
    p.a.share = (p.packs * row_groups > 4 ? 2 : 1) * kTileOutputs;
    p.blocks = static_cast<int>(p.a.shares() * row_groups);
    return p;
  }
  static bool takes(const DecodeMatmul& op) {
    return all_aligned(op.adapter.a, op.adapter.b) &&
           (!op.adapter ||
            op.x.rows() * ceil_div(op.adapter.a.rows(), kPackWidth<bf16>) <= Gpu::kMailboxPacks);
  }

  [[nodiscard]] __device__ AdapterRow row_at(int weight_row) const {
    AdapterRow row;
    int before = 0;
#pragma unroll
    for (int i = 0; i < BlockRows::kMost; ++i) {
      const int within = weight_row - parts[i].first;
      if (within >= 0 && within < parts[i].count)
        row = {b + (before + within) * rank, i * rank, (i + 1) * rank};
      before += parts[i].count;
    }
    return row;
  }
};

/// Carries x · aᵀ from the blocks that form it to the others. Each value is its own signal: it
/// travels with its bits inverted, and a box starts as zeros, which no rounded value inverts to.
///
/// Launches take two boxes in turn, and each empties the other box for the next. The first pack of
/// the memory has a count, to which a launch's blocks add 2¹⁶ in all, and then the packs that each
/// box was last given. So until a block has added its part, the count tells it whose turn it is.
class Mailbox {
 public:
  /// After `await_previous_kernel`.
  __device__ explicit Mailbox(const AdapterProblem& p)
      : p_(p), state_(p.blocks > 0 ? __ldcg(p.mailbox) : uint4{}) {}

  __device__ void send(int row, int column, float value) const {
    const bool is_own =
        p_.adapters == nullptr || (column < p_.a.outputs && p_.owners[column] == p_.adapters[row]);
    auto* values = reinterpret_cast<volatile uint16_t*>(box(turn()) + row * p_.packs);
    values[column] = ~to_bf16_pair(is_own ? value : 0, 0);
  }

  /// By the whole block. Waits for some rows, and puts them in shared memory.
  __device__ void receive(int first_row, int rows, Bf16Pack* to) const {
    for (auto i = static_cast<int>(threadIdx.x); i < rows * p_.packs; i += kRingThreads) {
      Bf16Pack pack;
      for (bool is_whole = false; !is_whole;) {
        asm volatile("ld.volatile.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]),
                       "=r"(pack.words[3])
                     : "l"(box(turn()) + first_row * p_.packs + i)
                     : "memory");
        uint32_t empty = 0;
#pragma unroll
        for (uint32_t& word : pack.words) {
          empty |= (word - 0x00010001) & ~word;
          word = ~word;
        }
        is_whole = (empty & 0x80008000) == 0;
      }
      to[i] = pack;
    }
  }

  /// By the whole block, at any time after a barrier. It may still send and receive.
  __device__ void pass_turn_on() const {
    if (p_.blocks == 0) return;
    const unsigned given = turn() == 0 ? state_.z : state_.y;
    for (unsigned i = blockIdx.x * kRingThreads + threadIdx.x; i < given;
         i += gridDim.x * kRingThreads)
      box(1 - turn())[i] = {};
    if (threadIdx.x > 0) return;
    if (blockIdx.x == 0) (turn() == 0 ? p_.mailbox->y : p_.mailbox->z) = p_.rows * p_.packs;
    atomicAdd(&p_.mailbox->x, blockIdx.x == 0 ? 0x10001 - gridDim.x : 1);
  }

 private:
  [[nodiscard]] __device__ unsigned turn() const { return state_.x / 0x10000 % 2; }
  [[nodiscard]] __device__ uint4* box(unsigned which) const {
    return p_.mailbox + Gpu::kMailboxHeaderPacks + which * Gpu::kMailboxPacks;
  }

  const AdapterProblem& p_;
  uint4 state_;
};

}  // namespace kiln::cuda
