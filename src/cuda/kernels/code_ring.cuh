// A block's quantised weights for a few rows. Codes come several times as fast as bf16, so each
// must take fewer instructions. The weights are therefore the tensor cores' larger operand, every
// copy takes whole cache lines, and the scales of the block's whole share come first.
#pragma once

#include "cuda/kernels/decode_inputs.cuh"

namespace kiln::cuda {

/// A piece of work is so many outputs, with so many bytes of each one's codes. The warps take the
/// pieces in turn.
inline constexpr int kPieceOutputs = 16;
inline constexpr int kPieceRowBytes = 128;

/// A share's scales lie in one run, or with gates in two. This is the room for one, from the
/// 16-byte boundary before it.
__host__ __device__ inline int scale_run_bytes(const WeightRows& w) {
  const int rows =
      (w.share + kPieceOutputs - 1) / kPieceOutputs * kPieceOutputs / (w.gated ? 2 : 1);
  return rows * (w.packs * kPackWidth<bf16> / static_cast<int>(kQuantizationBlock)) * 2 + 16;
}

template <class Format, int Stages>
class CodeRing {
 public:
  /// The ring is as large as `Stages` of bf16.
  __device__ CodeRing(const WeightRows& w, const DecodeInputs& in, const Bf16Pack* x,
                      const void* slots, const void* scales, int first_output, int end_output)
      : share_start_(first_output),
        rows_(in.rows),
        row_bytes_(w.packs * kPackBytes),
        blocks_(w.packs / kBlockPacks),
        segments_((row_bytes_ + kPieceRowBytes - 1) / kPieceRowBytes),
        stride_{kRingWarps / segments_, kRingWarps % segments_},
        filled_{ring_warp() / segments_, ring_warp() % segments_},
        taken_(filled_),
        rows_in_four_(w.gated ? 2 : 4),
        outputs_left_(end_output - first_output - lane_index() / 8),
        from_(w.data + int64_t{w.row_of(first_output + lane_index() / 8)} * row_bytes_ +
              lane_index() % 8 * 16) {
    const uint32_t own = shared_address(slots) + ring_warp() * kPieceBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      to_[i] = kept(own + place(lane_index() / 8 + 4 * i, lane_index() % 8));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes_[i] = kept(own + place(lane_index() % 16, 2 * i + lane_index() / 16));
    const Bf16Pack* inputs = x + min(lane_index() / 4, in.rows - 1) * in.row_stride();
    first_input_ = kept(shared_address(inputs) + lane_index() % 4 * (kIsNarrow ? 16 : 8));
    last_input_ = kept(shared_address(inputs + w.packs) - (kIsNarrow ? 16 : 8));
    copy_scales(w, shared_address(scales), first_output, end_output);
  }

  __device__ void fill_all() {
#pragma unroll 1
    for (int slot = 0; slot < Stages; ++slot) fill();
  }

  /// Leaves this warp's sums for the outputs from `first_output` to `end_output`, by tile, row and
  /// output. Moves `first_output` past them.
  __device__ void multiply(int& first_output, int end_output, float (&sums)[kRingThreads]) {
    const int first = first_output - share_start_;
    const int end = end_output - share_start_;
    first_output = end_output;
#pragma unroll
    for (int i = 0; i < kRingThreads; i += kWarp) sums[i + lane_index()] = 0;
    __syncwarp();
    const int first_row = lane_index() % 4 * 2;
#pragma unroll 1
    for (; taken_.tile * kPieceOutputs < end; advance(taken_)) {
      const Floats<4> product = multiply_piece();
      float* own = sums + (taken_.tile * kPieceOutputs - first) * rows_ + first_row * kTileOutputs +
                   lane_index() / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first_row + i % 2 < rows_) own[(i / 2 * rows_ + i % 2) * kTileOutputs] += product[i];
      }
    }
  }

 private:
  using Codes = typename Format::Codes;
  static constexpr int kPackBytes = sizeof(Codes);
  static constexpr bool kIsNarrow = kPackBytes == 4;
  static constexpr int kBlockPacks = kQuantizationBlock / kPackWidth<bf16>;
  static constexpr int kPiecePacks = kPieceRowBytes / kPackBytes;
  static constexpr int kPieceBlocks = kPiecePacks / kBlockPacks;
  static constexpr int kPieceBytes = kPieceOutputs * kPieceRowBytes;
  static constexpr uint32_t kSlotBytes = kRingWarps * kPieceBytes;

  struct Piece {
    int tile, segment;
  };

  /// Rows swap their parts of 16 bytes, so that those which are read together lie in different
  /// banks.
  __device__ static int place(int row, int part) {
    return row * kPieceRowBytes + (part ^ row % 8) * 16;
  }

  __device__ void advance(Piece& piece) const {
    piece.segment += stride_.segment;
    const bool wraps = piece.segment >= segments_;
    piece = {piece.tile + stride_.tile + (wraps ? 1 : 0), piece.segment - (wraps ? segments_ : 0)};
  }

  /// By the whole block, as one group of copies.
  __device__ void copy_scales(const WeightRows& w, uint32_t to, int first_output, int end_output) {
    const int runs = w.gated ? 2 : 1;
    const int g = lane_index() / 4;
#pragma unroll 1
    for (int run = 0; run < runs; ++run, to += scale_run_bytes(w)) {
      const int64_t first = int64_t{w.row_of(first_output + run)} * blocks_ * 2;
      const auto before = static_cast<int>(first % 16);
      const int bytes = before + (end_output - first_output) / runs * blocks_ * 2;
      const uint8_t* from = reinterpret_cast<const uint8_t*>(w.scales) + (first - before);
#pragma unroll 1
      for (auto at = static_cast<int>(threadIdx.x) * 16; at < bytes; at += kRingThreads * 16)
        copy_bytes(to + at, from + at, min(bytes - at, 16));
      if (g % runs == run) scales_ = to + before + g / runs * blocks_ * 2;
    }
    __pipeline_commit();
  }

  /// Starts copying the next piece to the oldest slot. What lies outside the share becomes zeros.
  __device__ void fill() {
    const int byte = filled_.segment * kPieceRowBytes;
    const int step = rows_in_four_ * row_bytes_;
    const int outputs = byte + lane_index() % 8 * 16 < row_bytes_
                            ? outputs_left_ - filled_.tile * kPieceOutputs
                            : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      copier_.start(to_[i % 2] + slot_ + i / 2 * 8 * kPieceRowBytes,
                    from_ + ((4 * filled_.tile + i) * step + byte), 4 * i < outputs);
    __pipeline_commit();
    slot_ = slot_ == (Stages - 1) * kSlotBytes ? 0 : slot_ + kSlotBytes;
    advance(filled_);
  }

  /// This lane's inputs for a pack of weights. A pack of wide codes is two halves, 16 weights
  /// apart. Past the row's end any input serves, since the scales are zeros.
  [[nodiscard]] __device__ Bf16Pack inputs_at(int chunk) const {
    const uint32_t at =
        first_input_ + (taken_.segment * kPiecePacks + chunk * kChunkPacks) * sizeof(Bf16Pack);
    if constexpr (kIsNarrow) {
      return load_shared<Bf16Pack>(min(at, last_input_));
    } else {
      const auto low = load_shared<Codes>(min(at, last_input_));
      const auto high = load_shared<Codes>(min(at + 32, last_input_));
      return {{low.words[0], low.words[1], high.words[0], high.words[1]}};
    }
  }

  /// Lane 4g + t gets the rows 2t and 2t + 1 of output g, and then of output g + 8.
  __device__ Floats<4> multiply_piece() {
    constexpr int kChunks = kPiecePacks / kChunkPacks;
    // Lane 4g + t fetches the scales of block t for the others: as floats, or for FP8 as pairs.
    const int block = taken_.segment * kPieceBlocks + lane_index() % kPieceBlocks;
    uint32_t scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t scale = load_shared<uint16_t>(
          scales_ +
          2 * ((4 * taken_.tile + 2 * half) * rows_in_four_ * blocks_ + min(block, blocks_ - 1)));
      scales[half] = block < blocks_ ? scale * (kIsNarrow ? 0x10000U : 0x10001U) : 0;
    }
    Bf16Pack inputs[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) inputs[i] = inputs_at(i);
    wait_for_all_but<Stages - 1>();
    __syncwarp();
    uint32_t words[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i][0]), "=r"(words[i][1]), "=r"(words[i][2]), "=r"(words[i][3])
                   : "r"(codes_[i] + slot_)
                   : "memory");
    fill();
    Floats<4> total{};
#pragma unroll
    for (int own = 0; own < kPieceBlocks; ++own) {
      const uint32_t of_block[2]{__shfl_sync(kAllLanes, scales[0], own, 4),
                                 __shfl_sync(kAllLanes, scales[1], own, 4)};
      // Levels are scaled after their sum, which takes fewer instructions. FP8's are too small for
      // that.
      const auto weights = [&](int chunk, int half) {
        if constexpr (kIsNarrow) {
          return Format::levels({{words[chunk / 2][chunk % 2 * 2 + half]}});
        } else {
          return Format::expand({{words[chunk][half], words[chunk][2 + half]}}, of_block[half]);
        }
      };
      Floats<4> sums{};
#pragma unroll
      for (int i = 2 * own; i < 2 * own + 2; ++i)
        RowChunk::of(weights(i, 0), weights(i, 1)).multiply(sums, inputs[i]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        total[i] += kIsNarrow ? sums[i] * same_bits<float>(of_block[i / 2]) : sums[i];
    }
    return total;
  }

  int share_start_, rows_, row_bytes_, blocks_, segments_;
  Piece stride_, filled_, taken_;
  int rows_in_four_;  ///< The weight's rows from one output to the fourth after it.
  int outputs_left_;  ///< From the first that this lane copies.
  const uint8_t* from_;
  uint32_t slot_ = first_slot();
  // These are addresses in shared memory, those of the ring in its first slot.
  uint32_t to_[2], codes_[4], scales_ = 0, first_input_, last_input_;
  WeightCopier copier_;
};

}  // namespace kiln::cuda
