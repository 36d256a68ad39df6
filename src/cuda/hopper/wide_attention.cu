#include "cuda/hopper/warpgroup_mma.cuh"
#include "cuda/hopper/wide_attention.cuh"
#include "cuda/kernels/wide_attention.cuh"

namespace kiln::cuda::hopper {
namespace {

template <int Slots>
struct FedShared {
  wide::Shared<WarpgroupMma> data;
  Ring<Slots> ring;
  Barrier own;
};

/// A warpgroup's side of the ring, with FetchRing's members.
template <int Slots>
class Consumer {
 public:
  __device__ explicit Consumer(Ring<Slots>& ring) : ring_(ring), is_first_(warp_index() < 4) {}

  __device__ int await() {
    if (turn_ > 0) ring_.empty(turn_ - 1).arrive_as_warp();
    // The second warpgroup starts one product late, so that each one's softmax runs beside the
    // other's matmuls.
    if (is_first_ && turn_ == 1) arrive_at_barrier(1, wide::kThreads);
    if (!is_first_ && turn_ == 0) named_barrier(1, wide::kThreads);
    ring_.wait_full(turn_);
    return static_cast<int>(Ring<Slots>::slot(turn_++));
  }

  __device__ void operator()() const {}

 private:
  Ring<Slots>& ring_;
  bool is_first_;
  uint32_t turn_ = 0;
};

/// How a block gets its tiles on Hopper: a third warpgroup has one thread that copies them by TMA.
struct TmaFed {
  using Mma = WarpgroupMma;
  static constexpr int kBlockThreads = wide::kThreads + kWarpgroup;
  static constexpr int64_t kSharedBytes = sizeof(FedShared<wide::kMostSlots>);

  TmaFed(const Launch& launch, const Tensor& qkv_tensor, const Tensor& dy_tensor) {
    if (launch.dry()) return;
    qkv = tensor_map(qkv_tensor, wide::kRows, qkv_tensor.shape()[0]);
    dy = tensor_map(dy_tensor, wide::kRows, qkv_tensor.shape()[0]);
  }

  template <class Sweep>
  __device__ void run(Sweep sweep) const {
    auto& s = shared_layout<FedShared<Sweep::kSlots>>();
    if (threadIdx.x == 0) {
      s.ring.init(1, wide::kThreads / kWarp);
      s.own.init(1);
      publish_shared();
    }
    __syncthreads();
    if (warp_index() >= wide::kThreads / kWarp) {
      shrink_registers<24>();
      if (threadIdx.x == wide::kThreads) produce(sweep, s);
    } else {
      grow_registers<240>();
      Consumer consumer(s.ring);
      s.own.wait(0);
      sweep.consume(consumer);
    }
  }

  template <class Sweep, int Slots>
  __device__ void produce(const Sweep& sweep, FedShared<Slots>& s) const {
    const auto load = [this](uint32_t to, const wide::Source& source, Barrier& done) {
#pragma unroll 1
      for (int tile = 0; tile < Sweep::kTiles; ++tile)
        load_tile(to + tile * SquareTile::kBytes, source.is_dy ? dy : qkv,
                  {(source.place * Sweep::kTiles + tile) * kTileCols, source.first, source.batch},
                  done);
    };
    s.own.arrive_expecting(Sweep::kOwnTiles * SquareTile::kBytes);
    sweep.for_each_own([&](uint32_t to, const wide::Source& source) { load(to, source, s.own); });
    uint32_t turn = 0;
    sweep.for_each_other([&](const wide::Source& source, const wide::QueryStats* stats) {
      const auto slot = static_cast<int>(Ring<Slots>::slot(turn));
      const uint32_t stats_bytes = stats != nullptr ? sizeof(wide::QueryStats) : 0;
      s.ring.wait_empty(turn);
      Barrier& full = s.ring.full(turn++);
      full.arrive_expecting(Sweep::kTiles * SquareTile::kBytes + stats_bytes);
      load(sweep.other_tile(slot, 0), source, full);
      if (stats != nullptr)
        load_bytes(shared_address(&s.data.stats[slot]), stats, stats_bytes, full);
    });
  }

  CUtensorMap qkv{}, dy{};
};

}  // namespace

bool wide_attention(Launch& launch, const Attention& op) {
  return is_hopper(launch) && wide::forward<TmaFed>(launch, op);
}

bool wide_attention_backward(Launch& launch, const AttentionBackward& op) {
  return is_hopper(launch) && wide::backward<TmaFed>(launch, op);
}

}  // namespace kiln::cuda::hopper
