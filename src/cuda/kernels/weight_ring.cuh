// A block's weights, on their way through a ring in shared memory. It takes its outputs a tile of
// eight at a time. Its warps split the inputs, and each keeps its own part of the ring full.
#pragma once

#include <cuda_pipeline_primitives.h>
#include "cuda/kernels/decode_matmul.cuh"
#include "cuda/kernels/weight_formats.cuh"

namespace kiln::cuda {

inline constexpr int kRingThreads = 256;
inline constexpr int kRingWarps = kRingThreads / kWarp;
/// A stage of the ring has so many packs of each of a tile's weight rows for each warp.
inline constexpr int kWarpPacks = 16;
inline constexpr int kWarpChunks = kWarpPacks / kChunkPacks;
inline constexpr int kStageRowPacks = kRingWarps * kWarpPacks;

__device__ inline int ring_warp() { return static_cast<int>(threadIdx.x / kWarp); }

/// A matrix whose outputs are shared out among blocks.
struct WeightRows {
  const uint8_t* data;
  const bf16* scales;
  int packs;  ///< A row has so many packs of eight weights.
  int outputs;
  bool gated;  ///< Then outputs are counted with each gate followed by its value.
  int share;   ///< The outputs of a block.
  int tile_stages;
  int together = 1;  ///< The tiles that take each stage in turn, before any takes its next.

  /// A gate and its value stay in one share.
  static WeightRows of(const Tensor& weight, const QuantizedWeights& quantized, int64_t inputs,
                       bool gated, int64_t shares) {
    const int64_t outputs = (quantized ? quantized.size() : weight.size()) / inputs;
    const int64_t packs = inputs / kPackWidth<bf16>;
    return {static_cast<const uint8_t*>((quantized ? quantized.codes : weight).data()),
            quantized.scales.as<bf16>(),
            static_cast<int>(packs),
            static_cast<int>(outputs),
            gated,
            static_cast<int>(round_up(ceil_div(outputs, shares), gated ? 2 : 1)),
            static_cast<int>(ceil_div(packs, kStageRowPacks))};
  }
  /// Scales are copied in aligned pairs.
  static bool takes(const Tensor& weight, const QuantizedWeights& quantized, int64_t inputs) {
    return all_aligned(weight, quantized.codes, quantized.scales) &&
           quantized.scales.size() % 2 == 0 &&
           inputs % (quantized ? kQuantizationBlock : kChunkPacks * kPackWidth<bf16>) == 0;
  }

  [[nodiscard]] int shares() const { return (outputs + share - 1) / share; }
  [[nodiscard]] __device__ int row_of(int output) const {
    return gated ? output / 2 + output % 2 * (outputs / 2) : output;
  }
};

/// An address in shared memory. It passes through an empty asm, so that the compiler keeps it in a
/// register and does not work it out again for each stage.
__device__ inline uint32_t kept(uint32_t address) {
  asm volatile("" : "+r"(address));
  return address;
}

/// 0, as a value that could differ between threads. If a part of a WeightCopier's address is the
/// same for a whole warp, CUDA 13.0's ptxas makes an illegal instruction of it for Hopper.
__device__ inline uint32_t first_slot() { return threadIdx.y; }

template <class T>
__device__ T load_shared(uint32_t address) {
  T value;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.words[0]), "=r"(value.words[1]), "=r"(value.words[2]),
                   "=r"(value.words[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(value.words[0]), "=r"(value.words[1])
                 : "r"(address)
                 : "memory");
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value.words[0]) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(value) : "r"(address) : "memory");
  }
  return value;
}

/// The sizes of a stage in this format.
template <class Format>
struct RingStage {
  static constexpr int kPackBytes = sizeof(typename Format::Codes);
  static constexpr bool kScaled = !std::is_same_v<Format, Bf16Format>;
  static constexpr int kRowBytes = kWarpPacks * kPackBytes;
  /// After its codes, a warp has a word for each of its rows' two scales.
  static constexpr int kWarpBytes = kTileOutputs * (kRowBytes + (kScaled ? 8 : 0));
  static constexpr int kBytes = kRingWarps * kWarpBytes;
  /// So many of them hold as many bytes of weights as one stage of bf16.
  static constexpr int kPerPlain = 16 / kPackBytes;
};

/// A warp's part of the ring. A block has too few warps to hide one instruction's wait for another,
/// and an H200's memory delivers a stage in under 1000 cycles. So a stage is one short run with no
/// branch, and its addresses are worked out beforehand. `Together` says that `together` may be
/// above 1.
template <class Format, int Stages, bool Together = false>
class WeightRing {
  using Stage = RingStage<Format>;

 public:
  __device__ WeightRing(const WeightRows& w, const void* slots, int first_output, int end_output)
      : tile_stages_(w.tile_stages),
        together_(w.together),
        row_step_((w.gated ? 1 : 2) * w.packs),
        rows_left_(end_output - first_output - copied_row()) {
    const int byte = lane_index() % kRowLanes * 16;
    const int copied_pack = ring_warp() * kWarpPacks + byte / Stage::kPackBytes;
    row_ = reinterpret_cast<const Codes*>(w.data) +
           int64_t{w.row_of(first_output + copied_row())} * w.packs + copied_pack;
    packs_left_ = w.packs - copied_pack;
    const uint32_t own = shared_address(slots) + ring_warp() * Stage::kWarpBytes;
    to_ = kept(own + place(copied_row(), byte));
    const int g = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kSwapped; ++i)
      first_chunks_[i] =
          kept(own + place(g, (i * kChunkPacks + lane_index() % 4) * Stage::kPackBytes));
    if constexpr (Stage::kScaled)
      find_scales(w, own + kTileOutputs * Stage::kRowBytes, first_output);
  }

  /// A kernel that waits for its turn beside a running one fills `gently`. With more bytes in
  /// flight than one stage has, the running kernel's reads would queue behind them.
  __device__ void fill_all(bool gently) {
#pragma unroll 1
    for (int slot = 0; slot < Stages; ++slot) {
      if (gently && slot > 0) __pipeline_wait_prior(0);
      fill();
    }
  }

  /// Lane 4g + t gets pack t of each of the oldest slot's chunks, for output g. The slot is filled
  /// again.
  __device__ void take(Bf16Pack (&weights)[kWarpChunks]) {
    wait_for_all_but<Stages - 1>();
    __syncwarp();
    Codes codes[kWarpChunks];
    uint32_t scales[2]{};
#pragma unroll
    for (int i = 0; i < kWarpChunks; ++i)
      codes[i] = load_shared<Codes>(first_chunks_[i % kSwapped] + slot_ +
                                    i / kSwapped * kSwapped * kChunkBytes);
#pragma unroll
    for (int i = 0; i < (Stage::kScaled ? 2 : 0); ++i)
      scales[i] = load_shared<uint16_t>(own_scales_[i] + slot_) * 0x10001U;
    __syncwarp();
    fill();
#pragma unroll
    for (int i = 0; i < kWarpChunks; ++i) weights[i] = Format::expand(codes[i], scales[i / 2]);
  }

 private:
  using Codes = typename Format::Codes;
  static constexpr uint32_t kLastSlot = (Stages - 1) * Stage::kBytes;
  static constexpr int kChunkBytes = kChunkPacks * Stage::kPackBytes;
  static constexpr int kBlockPacks = kQuantizationBlock / kPackWidth<bf16>;
  static constexpr int kRowLanes = Stage::kRowBytes / 16;  // They copy one row.
  static constexpr int kCopiedRows = kWarp / kRowLanes;    // One instruction copies them.
  static constexpr int kSwapped = Stage::kScaled ? 4 : 2;

  __device__ static int copied_row() { return lane_index() / kRowLanes; }
  __device__ static int scaled_row() { return lane_index() % 16 / 2; }

  /// Rows swap their chunks, so that those which are read together lie in different banks.
  __device__ static int place(int row, int byte) {
    const int rows_in_banks = Stage::kRowBytes < 128 ? 2 : 1;
    return row * Stage::kRowBytes + (byte ^ (row / rows_in_banks % kSwapped * kChunkBytes));
  }

  /// A copy takes at least a word, so a scale comes with a neighbour. It keeps to its half of the
  /// word, since stages and tiles are an even number of scales apart.
  __device__ void find_scales(const WeightRows& w, uint32_t words, int first_output) {
    const int blocks = w.packs / kBlockPacks;
    const int block = 2 * ring_warp() + lane_index() % 2;
    scale_ = w.scales + (int64_t{w.row_of(first_output + scaled_row())} * blocks + block) / 2 * 2;
    scaled_packs_left_ = w.packs - block * kBlockPacks;
    scale_to_ = kept(words + lane_index() % 16 * 4);
    const int g = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      own_scales_[i] =
          kept(words + (2 * g + i) * 4 + (w.row_of(first_output + g) % 2 * blocks + i) % 2 * 2);
  }

  /// Starts copying the next stage to the oldest slot. What lies past the end of a row or of the
  /// block's share is not read, and becomes zeros.
  __device__ void fill() {
    const int tile_step = kTileOutputs / 2 * row_step_;
    const int pack = next_stage_ * kStageRowPacks;
    const int offset = pack + next_tile_ * tile_step;
    const int rows = rows_left_ - next_tile_ * kTileOutputs;
#pragma unroll
    for (int row = 0; row < kTileOutputs; row += kCopiedRows) {
      copier_.start(to_ + slot_ + row * Stage::kRowBytes, row_ + (row / 2 * row_step_ + offset),
                    row < (pack < packs_left_ ? rows : 0));
    }
    if constexpr (Stage::kScaled) {
      copy_word_if(lane_index() < 16, scale_to_ + slot_,
                   scale_ + static_cast<unsigned>(offset) / kBlockPacks,
                   pack < scaled_packs_left_ && scaled_row() - copied_row() < rows);
    }
    __pipeline_commit();
    slot_ = slot_ == kLastSlot ? 0 : slot_ + Stage::kBytes;
    const int tiles = Together ? together_ : 1;
    if constexpr (Together) next_tile_ = next_tile_ + 1 == tiles ? 0 : next_tile_ + 1;
    next_stage_ += next_tile_ == 0 ? 1 : 0;
    const int ended = next_stage_ == tile_stages_ ? tiles : 0;
    next_stage_ = ended > 0 ? 0 : next_stage_;
    rows_left_ -= ended * kTileOutputs;
    row_ += ended * tile_step;
    if constexpr (Stage::kScaled) scale_ += static_cast<unsigned>(ended * tile_step) / kBlockPacks;
  }

  int tile_stages_, together_;
  int row_step_;      ///< In packs, from one output's weights to those of the next but one.
  int rows_left_;     ///< From this lane's first row of the next tiles on.
  const Codes* row_;  ///< This lane's first pack of that row.
  int packs_left_;    ///< From there to the row's end.
  const bf16* scale_ = nullptr;  ///< As those two, for the scale that this lane copies.
  int scaled_packs_left_ = 0;
  int next_stage_ = 0, next_tile_ = 0;
  uint32_t slot_ = first_slot();  ///< The oldest, in bytes from the first.
  // These are addresses in the first slot: where this lane copies to, and what it multiplies.
  uint32_t to_, scale_to_ = 0;
  uint32_t first_chunks_[kSwapped], own_scales_[2]{};
  WeightCopier copier_;
};

/// By the whole block. Asks L2 for a share of weights in bf16 that is more than the ring's
/// `Stages`, and small enough to stay there.
template <int Stages>
__device__ void prefetch_share(const WeightRows& w, int first_output, int end_output) {
  constexpr int kLine = 128;
  const int row_bytes = w.packs * static_cast<int>(sizeof(Bf16Pack));
  const int bytes = (end_output - first_output) * row_bytes;
  if (w.gated || w.scales != nullptr || bytes <= Stages * RingStage<Bf16Format>::kBytes ||
      bytes > (128 << 10))
    return;
  const uint8_t* own = w.data + int64_t{first_output} * row_bytes;
  for (auto at = static_cast<int>(threadIdx.x) * kLine; at < bytes; at += kRingThreads * kLine)
    bring_to_l2(own + at);
}

/// At least so much shared memory that a multiprocessor has room for only one such block. Blocks
/// that start early go wherever there is room, and two of a kernel that is bound by its
/// instructions take twice as long beside each other.
inline int64_t alone_on_multiprocessor(const Launch& launch, int64_t bytes) {
  return std::max<int64_t>(bytes, launch.shared_limit() / 2 + 1024);
}

}  // namespace kiln::cuda
