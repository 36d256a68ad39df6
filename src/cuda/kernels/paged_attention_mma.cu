// Attention over pages, on the tensor cores. A block has one head of keys of one row, with up to
// eight of the query heads that it serves, so it reads each key once for all of them. Its warps
// take tiles of 16 keys in turn, straight from global memory to registers, or for many rows through
// shared memory. With few rows and long sequences, several blocks split the keys, and a second
// kernel joins their results. A head of more than 128 has a block for each slice of that many
// channels of its values.

#include "cuda/kernels/paged_attention.cuh"
#include "cuda/kernels/weight_ring.cuh"

namespace kiln::cuda {
namespace {

using P = Bf16Pack;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kStreamThreads = 128;
constexpr int kStreamWarps = kStreamThreads / kWarp;
constexpr int kTileKeys = 16;
constexpr int kSetHeads = 8;
/// Fewer keys than this are not worth a block of their own.
constexpr int kSplitKeys = 512;
constexpr float kNoScore = -1e30F;

__device__ int block_threads() { return static_cast<int>(blockDim.x); }
__device__ int block_warps() { return block_threads() / kWarp; }

/// The channels of a head's result that one block forms.
template <int Size>
constexpr int kSlice = Size < 128 ? Size : 128;

/// The cache's elements are bf16, or with `InFp8` the codes of E4M3.
template <bool InFp8>
using Cached = std::conditional_t<InFp8, E4m3, bf16>;

struct Problem : PagedProblem<bf16, void> {
  const float *frequencies, *q_weight, *k_weight;
  float factor, epsilon;
  int sets, splits;
  float* parts;  ///< A `Part` for each of (rows, heads, slices, splits). Only with splits.
};

/// One head's softmax-weighted sum over some keys, relative to the largest of their scores, which
/// are in powers of 2.
template <int Size>
struct Part {
  float values[Size];
  float largest, weights;
};

/// Column c of the sum of `count` parts that lie `stride` apart, with its largest score and
/// weights.
template <int Size>
__device__ float3 join(const Part<Size>* parts, int count, int stride, int c) {
  float largest = kNoScore;
  for (int i = 0; i < count; ++i) largest = fmaxf(largest, parts[i * stride].largest);
  float value = 0;
  float weights = 0;
  for (int i = 0; i < count; ++i) {
    const Part<Size>& part = parts[i * stride];
    const float factor = fast_exp2(part.largest - largest);
    value += factor * part.values[c];
    weights += factor * part.weights;
  }
  return {value, largest, weights};
}

/// A column of a head's result, from what `join` gives for all of its keys.
__device__ float finish(float3 sum, const float* sinks, int64_t head) {
  // A sink that outweighs the keys by more than 2¹⁰⁰ leaves nothing of them in any case.
  return __fdividef(
      sum.x, sum.z + (sinks != nullptr ? fast_exp2(fminf(kLog2E * sinks[head] - sum.y, 100)) : 0));
}

/// What one block works on.
struct Share {
  __device__ Share(const Problem& p, unsigned slices) {
    const auto group = static_cast<int>(p.shape.group());
    const auto kv_heads = static_cast<unsigned>(p.shape.kv_heads);
    const unsigned block = blockIdx.x / slices;
    const auto set = static_cast<int>(block / p.splits % p.sets);
    slice = static_cast<int>(blockIdx.x % slices);
    split = static_cast<int>(block % p.splits);
    kv_head = static_cast<int>(block / p.splits / p.sets % kv_heads);
    row = block / p.splits / p.sets / kv_heads;
    first_head = kv_head * group + set * kSetHeads;
    heads = min(kSetHeads, group - set * kSetHeads);
    position = __ldcg(p.positions + row);
    first_key = static_cast<int>(p.shape.first_key(position));
    const int all_end = position / kTileKeys + 1;
    const int each = max((all_end - first_key / kTileKeys + p.splits - 1) / p.splits, kWarps);
    first_tile = first_key / kTileKeys + split * each;
    end_tile = min(first_tile + each, all_end);
  }

  [[nodiscard]] __device__ bool has_newest() const {
    return first_tile < end_tile && end_tile * kTileKeys > position;
  }

  int64_t row;
  int slice, split, kv_head, first_head, heads, position, first_key, first_tile, end_tile;
};

/// A lane's part of a head that a warp norms and turns: the pairs from its own on, 32 apart.
template <int Size>
struct HeadPairs {
  static constexpr int kCount = Size / 2 / kWarp;
  float2 at[kCount];

  template <class T>
  __device__ static HeadPairs load(const T* head) {
    HeadPairs pairs;
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      pairs.at[j] = {head[j * kWarp + lane_index()], head[Size / 2 + j * kWarp + lane_index()]};
    return pairs;
  }
  __device__ void store(bf16* head) const {
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      head[j * kWarp + lane_index()] = at[j].x;
      head[Size / 2 + j * kWarp + lane_index()] = at[j].y;
    }
  }

  /// The cosine and the sine of each pair's angle.
  __device__ static HeadPairs angles(const Problem& p, int position) {
    HeadPairs pairs;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      sincosf(static_cast<float>(position) * p.frequencies[j * kWarp + lane_index()],
              &pairs.at[j].y, &pairs.at[j].x);
      pairs.at[j] = {pairs.at[j].x * p.factor, pairs.at[j].y * p.factor};
    }
    return pairs;
  }

  /// `weight` may be null, for no norm.
  __device__ void norm_and_turn(const float* weight, float epsilon, const HeadPairs& by) {
    if (weight != nullptr) {
      const HeadPairs scales = load(weight);
      float squares = 0;
#pragma unroll
      for (const float2& pair : at) squares += pair.x * pair.x + pair.y * pair.y;
      const float rstd = rsqrtf(warp_reduce<Add>(squares) / Size + epsilon);
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        at[j] = {at[j].x * rstd * scales.at[j].x, at[j].y * rstd * scales.at[j].y};
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      at[j] = {at[j].x * by.at[j].x - at[j].y * by.at[j].y,
               at[j].y * by.at[j].x + at[j].x * by.at[j].y};
  }
};

/// A block's vectors of one token: its queries, and then the key and the value if it has the
/// newest.
template <int Size, bool InFp8>
struct Newest {
  __device__ Newest(const Problem& p, const Share& share, bool decodes, bf16* shared)
      : qkv(p.qkv + share.row * p.shape.qkv_width()),
        cached(static_cast<Cached<InFp8>*>(p.cache) + p.offset_of(share.row, share.position) +
               share.kv_head * Size),
        queries(shared),
        heads(share.heads),
        count(share.heads + (decodes && share.has_newest() ? 2 : 0)),
        first_query(share.first_head * Size),
        key(p.shape.query_width() + share.kv_head * Size),
        kv_width(p.shape.kv_width()) {}

  [[nodiscard]] __device__ int64_t after_key(int vector) const {
    return vector > heads ? kv_width : 0;
  }
  [[nodiscard]] __device__ const bf16* source(int vector) const {
    return qkv + (vector < heads ? first_query + vector * Size : key + after_key(vector));
  }

  /// Copies an element that this thread has put in shared memory. Its code stays there too, after
  /// the vectors.
  __device__ void cache(int vector, int column) const {
    const bf16 value = queries[vector * Size + column];
    if constexpr (InFp8) {
      const E4m3 code(value);
      cached[after_key(vector) + column] = reinterpret_cast<E4m3*>(
          queries + (kSetHeads + 2) * Size)[(vector - heads) * Size + column] = code;
    } else {
      cached[after_key(vector) + column] = value;
    }
  }

  __device__ void copy() const {
    for (auto at = static_cast<int>(threadIdx.x) * 8; at < count * Size;
         at += block_threads() * 8) {
      const P pack = P::load(source(at / Size) + at % Size);
      pack.store(queries + at);
      if (at / Size < heads) continue;
      if constexpr (InFp8) {
#pragma unroll
        for (int i = at; i < at + 8; ++i) cache(at / Size, i % Size);
      } else {
        pack.store(cached + after_key(at / Size) + at % Size);
      }
    }
  }

  /// As `copy`, with norms and RoPE. `weights` are the queries' and then the key's, or null.
  __device__ void turn(const float* weights, float epsilon, const HeadPairs<Size>& angles) const {
    using Pairs = HeadPairs<Size>;
    const auto prepare = [&](int vector, Pairs pairs) {
      const float* weight = weights != nullptr && vector == heads ? weights + Size : weights;
      if (vector <= heads) pairs.norm_and_turn(weight, epsilon, angles);
      pairs.store(queries + vector * Size);
      if (vector < heads) return;
#pragma unroll
      for (int j = 0; j < 2 * Pairs::kCount; ++j) cache(vector, j * kWarp + lane_index());
    };
    // A warp loads two vectors before it works on either.
#pragma unroll 1
    for (auto own = static_cast<int>(threadIdx.x / kWarp); own < count; own += 2 * block_warps()) {
      const int other = own + block_warps();
      const Pairs first = Pairs::load(source(own));
      const Pairs second = other < count ? Pairs::load(source(other)) : Pairs{};
      prepare(own, first);
      if (other < count) prepare(other, second);
    }
  }

  const bf16* qkv;
  Cached<InFp8>* cached;
  bf16* queries;
  int heads, count;
  int64_t first_query, key, kv_width;
};

/// Waits for qkv, and leaves the queries in shared memory. With `Decodes`, it also gives them and
/// the key their norms and RoPE, and puts the key and the value after them and in the cache.
template <int Size, bool Decodes, bool InFp8, class Work>
__device__ void take_newest(const Problem& p, const Share& share, bf16* queries,
                            const Work& before_waiting) {
  __shared__ float norm_weights[Decodes ? 2 * Size : 1];
  const bool turns = Decodes && p.frequencies != nullptr;
  const auto angles = turns ? HeadPairs<Size>::angles(p, share.position) : HeadPairs<Size>{};
  if (Decodes && p.q_weight != nullptr) {
    for (auto i = static_cast<int>(threadIdx.x); i < 2 * Size; i += block_threads())
      norm_weights[i] = (i < Size ? p.q_weight : p.k_weight)[i % Size];
    __syncthreads();
  }
  const Newest<Size, InFp8> newest(p, share, Decodes, queries);
  before_waiting();
  await_previous_kernel();
  // Only now, so that the next matmul fetches its weights while this kernel leaves memory idle.
  if constexpr (Decodes) release_next_kernel();
  turns ? newest.turn(p.q_weight != nullptr ? norm_weights : nullptr, p.epsilon, angles)
        : newest.copy();
  __syncthreads();
}

// In a warp, lane 4g + t works for query head g.
__device__ int g() { return static_cast<int>(threadIdx.x % kWarp / 4); }
__device__ int t() { return static_cast<int>(threadIdx.x % 4); }
/// The four keys of a tile whose scores this lane gets.
__device__ int own_key(int i) { return 2 * t() + i % 2 + i / 2 * 8; }

/// A lane's packs of a tile's keys and values, as the tensor cores take them.
template <int Size, bool InFp8>
struct KeyTile {
  using Format = std::conditional_t<InFp8, E4m3Format, Bf16Format>;
  using Codes = typename Format::Codes;
  static constexpr int kKeyPacks = Size / 32;
  static constexpr int kChunks = kSlice<Size> / 64;
  Codes k[2][kKeyPacks];
  Codes v[4][kChunks];
  int low,
      high;  ///< The first and the last key that the query sees, counted from the tile's first.

  __device__ void load(const Problem& p, const Share& share, int tile) {
    const int first = tile * kTileKeys;
    const auto kv_width = static_cast<int>(p.shape.kv_width());
    const auto* keys = static_cast<const Cached<InFp8>*>(p.cache) + p.offset_of(share.row, first) +
                       share.kv_head * Size;
    low = share.first_key - first;
    high = share.position - first;
    // What lies outside may be anything, so its loads repeat a key that is seen.
    for_each_pack(share, [&](Codes& pack, int key, int which, int column) {
      const auto* from = keys + (2 * min(max(key, low), high) + which) * kv_width + column;
      pack = same_bits<Codes>(
          __ldcg(reinterpret_cast<const std::conditional_t<InFp8, uint2, uint4>*>(from)));
    });
  }

  /// The newest key and value, which follow each other there, may not have been in the cache yet.
  __device__ void take_newest(const Share& share, const Cached<InFp8>* newest) {
    if (high >= kTileKeys) return;
    for_each_pack(share, [&](Codes& pack, int key, int which, int column) {
      if (max(key, low) >= high)
        pack = *reinterpret_cast<const Codes*>(newest + which * Size + column);
    });
  }

  /// Calls body(pack, its key, 1 for a value and otherwise 0, its column).
  template <class Body>
  __device__ void for_each_pack(const Share& share, const Body& body) {
    const int slice = Size > kSlice<Size> ? share.slice * kSlice<Size> : 0;
#pragma unroll
    for (int i = 0; i < 2 * kKeyPacks; ++i)
      body(k[i % 2][i / 2], g() + i % 2 * 8, 0, (i / 2 * 4 + t()) * 8);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i)
      body(v[i % 4][i / 4], own_key(i % 4), 1, slice + i / 4 * 64 + g() * 8);
  }
};

/// A warp's next tile, on its way through shared memory. So it comes while the warp works on the
/// one before, and in whole cache lines.
template <int Size, bool InFp8>
class TileStream {
  static constexpr int kRowBytes = Size * sizeof(Cached<InFp8>);
  // The padding puts the rows that are read together in different banks.
  static constexpr int kKeyStride = kRowBytes + (InFp8 ? 32 : 64);
  static constexpr int kValueStride = kRowBytes + 16;
  static constexpr int kStarts = 8;

 public:
  static constexpr int kBytes = kTileKeys * (kKeyStride + kValueStride);

  /// Each head goes round its tiles from another start. So while some read a prompt that rows
  /// share, which comes from L2, the others keep memory busy.
  __device__ TileStream(const Problem& p, const Share& share, uint32_t slot)
      : p_(p),
        share_(share),
        slot_(slot),
        left_(max(share.end_tile - first_tile() + kStreamWarps - 1, 0) / kStreamWarps),
        tile_(first_tile() + left_ * (share.kv_head % kStarts) / kStarts * kStreamWarps),
        offset_(next_offset()) {}

  /// One group of copies, which is empty after the last tile.
  __device__ void start_next() {
    if (left_ > 0) copy_tile();
    __pipeline_commit();
    --left_;
    started_ = tile_;
    tile_ = tile_ + kStreamWarps < share_.end_tile ? tile_ + kStreamWarps : first_tile();
    offset_ = next_offset();
  }
  [[nodiscard]] __device__ bool has_started() const { return left_ >= 0; }

  /// Takes the tile that was started.
  __device__ void take(KeyTile<Size, InFp8>& tile) const {
    __pipeline_wait_prior(0);
    __syncwarp();
    tile.low = share_.first_key - started_ * kTileKeys;
    tile.high = share_.position - started_ * kTileKeys;
    tile.for_each_pack(share_, [&]<class Codes>(Codes& pack, int key, int which, int column) {
      pack = load_shared<Codes>(place(key, which) + column * sizeof(Cached<InFp8>));
    });
    __syncwarp();
  }

 private:
  __device__ void copy_tile() const {
    constexpr int kRowLanes = kRowBytes / 16;
    const int which = lane_index() / kRowLanes % 2;
    const int byte = lane_index() % kRowLanes * 16;
    const auto width = static_cast<int>(p_.shape.kv_width() * sizeof(Cached<InFp8>));
    const auto* from =
        reinterpret_cast<const uint8_t*>(static_cast<const Cached<InFp8>*>(p_.cache) + offset_ +
                                         share_.kv_head * Size) +
        (which * width + byte);
    const int low = share_.first_key - tile_ * kTileKeys;
    const int high = share_.position - tile_ * kTileKeys;
    // Unrolled whole, this would keep each copy's address in a register, and those would spill.
#pragma unroll 2
    for (int first = 0; first < kTileKeys; first += kWarp / (2 * kRowLanes)) {
      const int key = first + lane_index() / (2 * kRowLanes);
      copy_bytes(place(key, which) + byte, from + 2 * min(max(key, low), high) * width, 16);
    }
  }

  [[nodiscard]] __device__ uint32_t place(int key, int which) const {
    return slot_ + (which == 0 ? key * kKeyStride : kTileKeys * kKeyStride + key * kValueStride);
  }
  [[nodiscard]] __device__ int64_t next_offset() const {
    return left_ > 0 ? p_.offset_of(share_.row, tile_ * kTileKeys) : 0;
  }
  [[nodiscard]] __device__ int first_tile() const { return share_.first_tile + ring_warp(); }

  const Problem& p_;
  const Share& share_;
  uint32_t slot_;
  int left_;  ///< Tiles that have not been started.
  int tile_, started_ = 0;
  int64_t offset_;
};

/// A warp's running sums.
template <int Size>
class WarpSums {
 public:
  template <class Tile>
  __device__ void add(const Tile& tile, const bf16* queries, int heads) {
    const auto expanded = [](const auto& codes) {
      return Tile::Format::expand(codes, kPairOfOnes);
    };
    Floats<4> dots[2]{};
#pragma unroll
    for (int i = 0; i < 4 * kKeyPacks; ++i) {
      const int word = i / 2 % 2 * 2;
      // The lanes of heads that the set lacks repeat its last.
      const P query = P::load(queries + min(g(), heads - 1) * Size + (i / 4 * 4 + t()) * 8);
      const P key = expanded(tile.k[i % 2][i / 4]);
      multiply_add(dots[i % 2], {{query.words[word], 0, query.words[word + 1], 0}}, key.words[word],
                   key.words[word + 1]);
    }
    const P weights =
        softmax({dots[0][0], dots[0][1], dots[1][0], dots[1][1]}, tile.low, tile.high);
    // Product j takes element j of each lane's packs, so its column g is the head's 8g + j.
#pragma unroll
    for (int j = 0; j < 8 * kChunks; ++j) {
      const auto pair = [&](int first) {
        return __byte_perm(expanded(tile.v[first][j / 8]).words[j % 8 / 2],
                           expanded(tile.v[first + 1][j / 8]).words[j % 8 / 2],
                           j % 2 == 0 ? 0x5410 : 0x7632);
      };
      Floats<4> sums{{values_[j].x, values_[j].y, 0, 0}};
      multiply_add(sums, weights, pair(0), pair(2));
      values_[j] = {sums[0], sums[1]};
    }
  }

  __device__ void store(Part<kSlice<Size>>* of_head, int heads) const {
    const float weights = warp_reduce<Add, 4>(weights_);
    if (g() >= heads) return;
    auto& part = of_head[g()];
#pragma unroll
    for (int j = 0; j < 8 * kChunks; ++j) {
      part.values[j / 8 * 64 + 16 * t() + j % 8] = values_[j].x;
      part.values[j / 8 * 64 + 16 * t() + 8 + j % 8] = values_[j].y;
    }
    if (t() != 0) return;
    part.largest = largest_;
    part.weights = weights;
  }

 private:
  static constexpr int kKeyPacks = KeyTile<Size, false>::kKeyPacks;
  static constexpr int kChunks = KeyTile<Size, false>::kChunks;

  /// Returns the keys' weights as a matmul's left operand, and scales the sums so far to match.
  __device__ P softmax(Floats<4> scores, int low, int high) {
    const float scale = kLog2E * rsqrtf(static_cast<float>(Size));
    float largest = largest_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = own_key(i) >= low && own_key(i) <= high ? scale * scores[i] : -INFINITY;
      largest = fmaxf(largest, scores[i]);
    }
    largest = warp_reduce<Max, 4>(largest);
    const float shrink = fast_exp2(largest_ - largest);
    largest_ = largest;
    weights_ *= shrink;
#pragma unroll
    for (float2& value : values_) value = {value.x * shrink, value.y * shrink};
#pragma unroll
    for (float& score : scores.at) weights_ += score = fast_exp2(score - largest);
    return {{to_bf16_pair(scores[0], scores[1]), 0, to_bf16_pair(scores[2], scores[3]), 0}};
  }

  float2 values_[8 * kChunks]{};
  float largest_ = kNoScore;
  float weights_ = 0;  ///< Of this lane's keys.
};

/// A thread for each key from a tile on. The weights have pushed the cache out of L2 since the last
/// token.
template <int Size, bool InFp8>
__device__ void prefetch_keys(const Problem& p, const Share& share, int tile) {
  const int own = tile * kTileKeys + static_cast<int>(threadIdx.x);
  if (own >= min(share.end_tile * kTileKeys, share.position)) return;
  const auto* key = static_cast<const Cached<InFp8>*>(p.cache) + p.offset_of(share.row, own) +
                    share.kv_head * Size;
#pragma unroll
  for (int i = 0; i < Size / 32; ++i) bring_to_l2(key + i % 2 * p.shape.kv_width() + i / 2 * 64);
}

/// For few blocks, which hold as many tiles as they can before their turn has come.
template <int Size, bool Decodes, bool InFp8>
__device__ void add_from_registers(const Problem& p, const Share& share, bf16* queries,
                                   const Cached<InFp8>* newest, WarpSums<Size>& sums) {
  constexpr int kAtOnce = InFp8 && Size <= 128 ? 2 : 128 / kSlice<Size>;
  using Tile = KeyTile<Size, InFp8>;
  Tile tiles[kAtOnce];
  const auto for_each_tile = [&](int first, const auto& body) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kWarps < share.end_tile) body(tiles[i], first + i * kWarps);
    }
  };
  const auto load = [&](Tile& tile, int index) { tile.load(p, share, index); };
  const int first_tile = share.first_tile + ring_warp();
  if constexpr (Decodes) prefetch_keys<Size, InFp8>(p, share, share.first_tile + kAtOnce * kWarps);
  take_newest<Size, Decodes, InFp8>(p, share, queries, [&] { for_each_tile(first_tile, load); });
  for (int first = first_tile; first < share.end_tile; first += kAtOnce * kWarps) {
    for_each_tile(first, [&](Tile& tile, int /*index*/) {
      if constexpr (Decodes) tile.take_newest(share, newest);
      sums.add(tile, queries, share.heads);
    });
    for_each_tile(first + kAtOnce * kWarps, load);
  }
}

/// For decoding with many blocks. The streams' memory is free again when this returns.
template <int Size, bool InFp8>
__device__ void add_from_stream(const Problem& p, const Share& share, bf16* queries,
                                const Cached<InFp8>* newest, WarpSums<Size>& sums) {
  using Stream = TileStream<Size, InFp8>;
  Stream stream(p, share, shared_address(shared_memory<P>()) + ring_warp() * Stream::kBytes);
  stream.start_next();
  take_newest<Size, true, InFp8>(p, share, queries, [] {});
#pragma unroll 1
  while (stream.has_started()) {
    KeyTile<Size, InFp8> tile;
    stream.take(tile);
    stream.start_next();
    tile.take_newest(share, newest);
    sums.add(tile, queries, share.heads);
  }
  __syncthreads();
}

template <int Size, bool Decodes, bool InFp8, bool Streams = false>
__global__ void __launch_bounds__(Streams ? kStreamThreads : kThreads,
                                  Streams ? 3 : (Size > 128 ? 1 : 2))
    attend_kernel(const __grid_constant__ Problem p) {
  constexpr int kOut = kSlice<Size>;
  const Share share(p, Size / kOut);
  __shared__ __align__(16) bf16 queries[(kSetHeads + (InFp8 ? 3 : 2)) * Size];
  const auto* newest = reinterpret_cast<const Cached<InFp8>*>(
      queries + (InFp8 ? kSetHeads + 2 : share.heads) * Size);
  WarpSums<Size> sums;
  if constexpr (Streams) {
    add_from_stream<Size, InFp8>(p, share, queries, newest, sums);
  } else {
    add_from_registers<Size, Decodes, InFp8>(p, share, queries, newest, sums);
  }
  auto* parts = shared_memory<Part<kOut>>();
  sums.store(parts + ring_warp() * share.heads, share.heads);
  __syncthreads();
  for (auto i = static_cast<int>(threadIdx.x); i < share.heads * kOut; i += block_threads()) {
    const float3 sum =
        join(parts + i / kOut, Streams ? block_warps() : kWarps, share.heads, i % kOut);
    const int64_t slice =
        (share.row * p.shape.heads + share.first_head + i / kOut) * (Size / kOut) + share.slice;
    if (p.splits == 1) {
      p.y[slice * kOut + i % kOut] = finish(sum, p.sinks, share.first_head + i / kOut);
      continue;
    }
    Part<kOut>& part = reinterpret_cast<Part<kOut>*>(p.parts)[slice * p.splits + share.split];
    part.values[i % kOut] = sum.x;
    if (i % kOut != 0) continue;
    part.largest = sum.y;
    part.weights = sum.z;
  }
}

/// A block for each slice of each head of each row.
template <int Size>
__global__ void join_splits_kernel(bf16* y, const float* parts, int splits, const float* sinks,
                                   unsigned slices, unsigned heads) {
  release_next_kernel();
  await_previous_kernel();
  const float3 sum = join(reinterpret_cast<const Part<Size>*>(parts) + int64_t{blockIdx.x} * splits,
                          splits, 1, static_cast<int>(threadIdx.x));
  y[thread_index()] = finish(sum, sinks, blockIdx.x / slices % heads);
}

template <int Size, bool Decodes>
void attend(const Launch& launch, const PagedDecodeAttention& decoding) {
  const PagedAttention& op = decoding.plain;
  const int64_t sets = ceil_div(op.shape.group(), kSetHeads);
  constexpr int kOut = kSlice<Size>;
  const int64_t blocks = op.y.rows() * op.shape.kv_heads * sets * (Size / kOut);
  const int64_t longest = op.page_tables.cols() * op.cache.shape()[1];
  const int64_t splits =
      std::clamp<int64_t>(launch.multiprocessors() / blocks, 1, ceil_div(longest, kSplitKeys));
  const int64_t slices = op.y.size() / kOut;
  const Problem p{PagedProblem<bf16, void>(op),
                  decoding.frequencies.as<float>(),
                  decoding.q_weight.as<float>(),
                  decoding.k_weight.as<float>(),
                  decoding.factor,
                  decoding.epsilon,
                  static_cast<int>(sets),
                  static_cast<int>(splits),
                  splits > 1 ? launch.scratch<float>(slices * splits * (kOut + 2)) : nullptr};
  const int64_t part_bytes =
      std::min<int64_t>(op.shape.group(), kSetHeads) * int64_t{sizeof(Part<kOut>)};
  if (!Decodes) store_in_pages(launch, op);
  const bool in_fp8 = op.cache.dtype() == DType::kE4M3;
  auto* kernel = in_fp8 ? attend_kernel<Size, Decodes, true> : attend_kernel<Size, Decodes, false>;
  int threads = kThreads;
  int64_t warp_bytes = part_bytes;
  if constexpr (Decodes && Size <= 128) {
    if (blocks > launch.multiprocessors()) {
      kernel =
          in_fp8 ? attend_kernel<Size, true, true, true> : attend_kernel<Size, true, false, true>;
      threads = kStreamThreads;
      warp_bytes = std::max<int64_t>(
          part_bytes, in_fp8 ? TileStream<Size, true>::kBytes : TileStream<Size, false>::kBytes);
    }
  }
  launch.prefer_shared_memory(kernel);
  launch(kernel,
         {blocks * splits, threads, threads / kWarp * warp_bytes,
          Decodes ? Start::kEarly : Start::kAfterPrevious},
         p);
  if (splits == 1) return;
  launch.prefer_shared_memory(join_splits_kernel<kOut>);
  launch(join_splits_kernel<kOut>, {slices, kOut, 0, Start::kEarly}, p.y, p.parts, p.splits,
         p.sinks, Size / kOut, static_cast<unsigned>(op.shape.heads));
}

template <bool Decodes>
bool attend_if_it_fits(const Launch& launch, const PagedDecodeAttention& op) {
  const PagedAttention& plain = op.plain;
  const int64_t size = plain.shape.head_size;
  if (plain.y.dtype() != DType::kBF16 || plain.cache.shape()[1] % kTileKeys != 0 ||
      !all_aligned(plain.cache, plain.qkv))
    return false;
  const auto attend_with = [&]<int Size>(Constant<Size>) {
    if (size == Size) attend<Size, Decodes>(launch, op);
    return size == Size;
  };
  return attend_with(Constant<64>()) || attend_with(Constant<128>()) ||
         attend_with(Constant<256>()) || attend_with(Constant<512>());
}

}  // namespace

bool mma_paged_attention(Launch& launch, const PagedAttention& op) {
  return attend_if_it_fits<false>(launch, {op});
}

bool mma_paged_decode_attention(Launch& launch, const PagedDecodeAttention& op) {
  return attend_if_it_fits<true>(launch, op);
}

}  // namespace kiln::cuda
