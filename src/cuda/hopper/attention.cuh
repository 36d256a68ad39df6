#pragma once

// What attention's two passes share. In both, resident blocks draw jobs from a counter, and a job
// belongs to one head of keys and values, with all the query heads that it serves.

#include "cuda/hopper/slab.cuh"

#include "cuda/kernels/attention_sizes.cuh"

namespace kiln::cuda::hopper::attention {

inline constexpr int kQueries = 64;  ///< In a tile of queries.
inline constexpr int kKeys = 128;    ///< In a block of keys.
inline constexpr int kJobSlots = 4;

using Tile = SharedTile<64>;

/// 1/√head size
template <int HeadSize>
inline constexpr float kScale = HeadSize == 64 ? 0.125F : 0.08838834764831845F;

using Sizes = AttentionSizes;

template <class TypedOp>
bool can_take(const Launch& launch, const TypedOp& op) {
  const int64_t padded_rows = op.qkv.shape()[0] * round_up(op.qkv.shape()[1], kKeys);
  return is_hopper(launch) && op.qkv.dtype() == DType::kBF16 && all_aligned(op.qkv, op.y) &&
         (op.shape.head_size == 64 || op.shape.head_size == 128) &&
         2 * padded_rows * op.shape.heads <= INT32_MAX;
}

/// Hands out jobs in order. Heads come in sets that fit in L2 together. A set's first jobs go out
/// for all its heads, then its second jobs, and so on. The longest come first, so that the blocks
/// end at about the same time.
struct JobOrder {
  int* counter;  ///< Zeroed by the kernel before.
  int all_heads, jobs_per_head, set_size;

  static JobOrder of(const Launch& launch, const Sizes& sizes, int64_t jobs_per_head,
                     int64_t largest_set) {
    const int all_heads = sizes.batch * sizes.kv_heads;
    const int64_t sets = ceil_div(all_heads, std::max<int64_t>(largest_set, 1));
    return {launch.scratch<int>(1), all_heads, static_cast<int>(jobs_per_head),
            static_cast<int>(ceil_div(all_heads, sets))};
  }

  [[nodiscard]] int64_t blocks(const Launch& launch) const {
    return std::min(all_heads * jobs_per_head, launch.multiprocessors());
  }

  struct Drawn {
    int head;   ///< Counted over all rows of the batch.
    int index;  ///< Among that head's jobs. Negative when there are no more.
  };

  [[nodiscard]] __device__ Drawn draw() const {
    const int ticket = atomicAdd(counter, 1);
    if (ticket >= all_heads * jobs_per_head) return {0, -1};
    const int first_head = ticket / (set_size * jobs_per_head) * set_size;
    const int size = min(set_size, all_heads - first_head);
    const int in_set = ticket - first_head * jobs_per_head;
    return {first_head + in_set % size, in_set / size};
  }
};

/// Carries jobs, which are structs of ints, from the thread that draws them to the other warps.
template <class Job>
class JobQueue {
 public:
  __device__ void init(uint32_t warps) { ring_.init(1, warps); }

  __device__ void post(uint32_t turn, const Job& job) {
    ring_.wait_empty(turn);
    jobs_[turn % kJobSlots] = job;
    ring_.full(turn).arrive();
  }

  /// By a whole warp. The shuffles let the compiler keep the job in uniform registers.
  __device__ Job take(uint32_t turn) {
    struct Words {
      int at[sizeof(Job) / sizeof(int)];
    };
    ring_.wait_full(turn);
    auto words = same_bits<Words>(jobs_[turn % kJobSlots]);
#pragma unroll
    for (int& word : words.at) word = __shfl_sync(kAllLanes, word, 0);
    ring_.empty(turn).arrive_as_warp();
    return same_bits<Job>(words);
  }

 private:
  Job jobs_[kJobSlots];
  Ring<kJobSlots> ring_;
};

}  // namespace kiln::cuda::hopper::attention
