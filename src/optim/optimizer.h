#pragma once

#include <optional>

#include "model/snapshot.h"
#include "model/weights.h"
#include "ops/muon.h"
#include "optim/zero_partition.h"

namespace kiln {

/// Learning rates, as multiples of the schedule's. A head that is tied has the embedding's.
struct RateFactors {
  float embedding = 1;
  float head = 1;
};

struct OptimizerSettings {
  AdamWSettings adamw{};
  std::optional<MuonSettings> muon{};  ///< For the blocks' matrices, in AdamW's place.
  bool fp32_norms = true;  ///< Otherwise the norms use the rounded weights, like the other layers.
  /// With bf16 the moments are in bf16, and the working weights are the only ones.
  DType state = DType::kF32;
  RateFactors rate_factors{};
  /// If it is not 0, a WeightStore gathers and reduces the blocks, and the flat buffers have this
  /// size.
  int64_t size_with_slots = 0;
  /// The moments and any master weights are in host memory, where the update's kernels work on
  /// them. With slots and one rank, so are the blocks' weights and gradients.
  bool on_host = false;
  bool leaves_blocks = false;  ///< To a LateUpdate. It needs slots, one rank and AdamW.
};

/// Owns the trainable parameters, their gradients, and this rank's share of the master weights and
/// the moments. Its calls queue work for the device, and all ranks must make them.
class Optimizer {
 public:
  using Part = Snapshot::Part;

  /// Only allocates.
  Optimizer(const Compute& compute, const Executor& executor, const ParameterTable& table,
            DType grad_dtype, const OptimizerSettings& settings);

  /// What the model reads, and where it puts its gradients.
  [[nodiscard]] const Storage& weights() const { return weights_; }
  [[nodiscard]] const Tensor& grads() const { return grads_; }
  /// This rank's share of those two, in the own layout.
  [[nodiscard]] const Tensor& own_weights() const { return rounded_ ? rounded_ : master_; }
  [[nodiscard]] const Tensor& own_grads() const { return own_grads_; }
  [[nodiscard]] const ZeroPartition& partition() const { return partition_; }
  [[nodiscard]] DType state_dtype() const { return settings_.state; }
  [[nodiscard]] bool has(Part part) const { return static_cast<bool>(tensor_of(part)); }

  /// Zeroes the state. Each parameter's master weights are then to be loaded, and rounded.
  void clear(const Executor& executor) const;
  /// Takes this rank's share of a whole host tensor.
  void load(const Executor& executor, Part part, const Parameter& parameter,
            const Tensor& host) const;
  void round_to_nearest(Executor& executor) const;
  /// A whole host tensor. Only a rank that `receives` gets it.
  [[nodiscard]] Tensor read(const Executor& executor, Part part, const Parameter& parameter,
                            bool receives) const;

  /// Starts adding up the ranks' gradients of a region of the Layout. A block in a slot has its
  /// norm found, before the next one takes its place.
  void start_reducing(Executor& executor, int64_t region) const;
  /// Adds up the embeddings and the vectors too, waits for all, and finds the gradient's norm.
  void finish_reducing(Executor& executor, const Tensor& norm) const;
  /// Updates this rank's share, unless `norm` is not finite.
  void update(Executor& executor, const Tensor& norm, const StepClock& clock) const;
  /// The part of that for one block, in the own layout, if AdamW has the blocks.
  [[nodiscard]] AdamW block_update(int64_t layer, const Tensor& norm, const StepClock& clock) const;
  /// Where a block stands in the flat buffers while it works, with slots and one rank.
  [[nodiscard]] Span slot_of(int64_t layer) const;
  /// Only the part of `update` which has matmuls to tune.
  void run_muon(Executor& executor, const Tensor& norm, const StepClock& clock) const;
  /// Hands each rank's share of the weights to the model, on every rank.
  void all_gather_weights(Executor& executor) const;

 private:
  /// Blocks that follow each other in the own layout and are laid out alike, so that one Muon op
  /// can update the same matrix in all of them.
  struct MuonGroup {
    struct Matrix {
      int64_t offset, rows, cols;  ///< The offset is within a block.
      int64_t experts;             ///< If it is not 0, so many such matrices follow each other.
      bool operator==(const Matrix&) const = default;
    };
    Span own;
    int64_t blocks;
    std::vector<Matrix> matrices;
  };

  /// A stretch of the own layout that one AdamW op updates.
  struct AdamWGroup {
    Span own;
    float rate_factor;
  };

  [[nodiscard]] const Tensor& tensor_of(Part part) const;
  [[nodiscard]] int64_t first_block() const {
    return partition_.own_region(Layout::kFirstBlock).first;
  }
  /// The tensor that really has the element `at` of one in the own layout. Where the blocks are on
  /// the host, the other weights and gradients stay in the flat buffers, at the same offsets.
  [[nodiscard]] Tensor home_of(const Tensor& own, int64_t at) const;
  [[nodiscard]] bool keeps(Part part, const Parameter& parameter) const;
  [[nodiscard]] AdamW update_of(Span own, const AdamWGroup& group, const Tensor& norm,
                                const StepClock& clock) const;
  /// From the gradients on the device, if there are `region_norms_`.
  void find_norm(Executor& executor, int64_t region) const;
  void find_decaying(const ParameterTable& table);
  void find_adamw_groups(int64_t end);
  void find_muon_groups(const ParameterTable& table);

  OptimizerSettings settings_;
  ZeroPartition partition_;
  int64_t whole_regions_;  ///< Those of the Layout that the flat buffers hold.
  bool blocks_are_on_host_;
  Span vectors_;  ///< In the flat buffer.
  Storage weights_;
  Tensor grads_;
  // These are in the own layout. If the state is in the working precision, nothing is rounded.
  Tensor own_grads_, rounded_, master_, exp_avg_;
  Tensor exp_avg_sq_, decays_;
  /// Each region's gradient norm, for one rank that trains the blocks. Offloaded gradients are then
  /// measured before they leave the device, and give the bits that others do.
  Tensor region_norms_;
  std::vector<Span> decaying_;
  std::vector<AdamWGroup> adamw_groups_;
  std::vector<MuonGroup> muon_groups_;
};

}  // namespace kiln
