#include "optim/streamed_store.h"

#include <algorithm>
#include <numeric>

#include "ops/host_link.h"
#include "ops/scale_add.h"

namespace kiln {
namespace {

/// What travels for one block: this rank's part, all ranks' parts in a slot, and each part's size.
struct Exchange {
  Tensor own, whole;
  Counts counts;
};

/// All traffic is queued on one stream. So once a block has arrived, the gradients that were sent
/// before it was asked for have arrived too, and those are the ones that had its slot.
class StreamedStore final : public WeightStore {
 public:
  StreamedStore(const Compute& compute, const Executor& executor, distributed::ProcessGroup group,
                const ParameterTable& placed, const Weights::Buffers& buffers,
                const Optimizer& optimizer, LateUpdate* late)
      : group_(std::move(group)),
        late_(late),
        ranks_(is_on_host() ? std::make_shared<HostLink>(compute.backend) : compute.communicator),
        layers_(placed.config.layers),
        weights_(layers_),
        sent_(compute.backend->make_event()) {
    for (std::unique_ptr<Event>& event : arrived_) event = compute.backend->make_event();
    placed.config.lora ? share_frozen(executor, placed.frozen, buffers)
                       : share_trained(executor, placed.trainable, optimizer);
  }

  void keep(const Executor& executor, int64_t layer) override {
    for (const auto& [own, whole, counts] : weights_[layer])
      executor.copy(whole.slice(ranks_->rank() * own.size(), own.size()), own);
  }

  void announce_pass(Executor& executor) override {
    if (executor.dry()) return;
    if (!is_on_host()) group_.ask_for_help();
    if (late_ != nullptr) late_->settle(executor);
  }

  void take_forward(Executor& executor, int64_t layer) override {
    if (layer == 0) prefetch(executor, 0, weights_[0]);
    await(executor, layer);
    if (layer + 1 < layers_) prefetch(executor, layer + 1, weights_[layer + 1]);
    if (late_ != nullptr) late_->apply(executor, layer);
  }

  void take_backward(Executor& executor, int64_t layer, bool accumulate) override {
    if (late_ != nullptr) late_->end_pass();
    // Gradients come back from the host, so that the kernels add to them as they do without a
    // store.
    const bool fetches_grads = accumulate && is_on_host() && !grads_.empty();
    const auto needs = [&](int64_t block) {
      // The forward pass has left the last blocks' weights in the slots.
      std::vector<Exchange> all;
      if (block >= 0 && block < layers_ - kSlots) all = weights_[block];
      if (block >= 0 && fetches_grads) all.push_back(grads_[block]);
      return all;
    };
    if (layer + 1 == layers_) prefetch(executor, layer, needs(layer));
    if (!needs(layer).empty()) await(executor, layer);
    prefetch(executor, layer - 1, needs(layer - 1));
    if (grads_.empty() || fetches_grads) return;
    if (accumulate) add_incoming(executor, layer + kSlots);
    // Blocks of different shapes share a slot, and the gaps between their matrices must be zeros.
    executor.fill_bytes(grads_[layer].whole, 0);
  }

  void release_backward(Executor& executor, int64_t layer, bool accumulate) override {
    if (grads_.empty()) return;
    if (is_on_host()) executor.join();  // The optimizer finds their norm while they are here.
    if (executor.dry()) return;
    const auto& [own, whole, counts] = grads_[layer];
    const bool adds = accumulate && !is_on_host();
    executor.wait_event(Stream::kExchange);
    ranks_->reduce_scatter(whole, adds ? incoming_for(layer) : own, counts, Stream::kExchange);
    if (layer > 0) return;
    sent_->record(Stream::kExchange);
    sent_->wait_event(Stream::kMain);
    for (int64_t last = 0; adds && last < kSlots; ++last) add_incoming(executor, last);
  }

 private:
  [[nodiscard]] bool is_on_host() const { return group_.ranks() == 1; }

  void share_frozen(const Executor& executor, const Layout& layout,
                    const Weights::Buffers& buffers) {
    std::vector<Tensor> planes{buffers.quantized.scales};
    if (const Tensor& codes = buffers.quantized.codes) {
      // The ranks exchange only floats, and gathering them changes no bit.
      planes.push_back(codes.view(0, {codes.size() / 4}, DType::kF32));
    } else {
      const int64_t first = layout.regions[Layout::kFirstBlock].first;
      planes = {buffers.frozen.flat.slice(first, layout.size() - first)};
    }
    for (const Tensor& slots : planes) {
      const int64_t size = slots.size() / kSlots;
      const int64_t share = size / ranks_->ranks();
      for (int64_t layer = 0; layer < layers_; ++layer)
        weights_[layer].push_back({is_on_host() ? executor.allocate_on_host({share}, slots.dtype())
                                                : executor.allocate({share}, slots.dtype()),
                                   slots.slice(layer % kSlots * size, size),
                                   Counts(ranks_->ranks(), share)});
    }
  }

  void share_trained(const Executor& executor, const Layout& layout, const Optimizer& optimizer) {
    int64_t largest = 1;
    for (int64_t layer = 0; layer < layers_; ++layer) {
      const Counts& counts = optimizer.partition().counts_of(Layout::kFirstBlock + layer);
      const Span own = optimizer.partition().own_region(Layout::kFirstBlock + layer);
      const Span whole{layout.regions[Layout::kFirstBlock + layer % kSlots].first,
                       std::accumulate(counts.begin(), counts.end(), int64_t{0})};
      weights_[layer].push_back({part_of(optimizer.own_weights(), own),
                                 part_of(optimizer.weights().flat, whole), counts});
      grads_.push_back(
          {part_of(optimizer.own_grads(), own), part_of(optimizer.grads(), whole), counts});
      largest = std::max(largest, own.count);
    }
    if (is_on_host()) return;
    for (Tensor& tensor : incoming_)
      tensor = executor.allocate({largest}, optimizer.grads().dtype());
  }

  void prefetch(Executor& executor, int64_t layer, const std::vector<Exchange>& parts) {
    if (executor.dry() || parts.empty()) return;
    executor.wait_event(Stream::kExchange);  // The slot's last block must have done its work.
    if (late_ != nullptr) late_->fetch(executor, layer);
    for (const auto& [own, whole, counts] : parts)
      ranks_->all_gather(own, whole, counts, Stream::kExchange);
    arrived_.at(layer % kSlots)->record(Stream::kExchange);
  }

  void await(const Executor& executor, int64_t layer) {
    if (!executor.dry()) arrived_.at(layer % kSlots)->wait_event(Stream::kMain);
  }

  [[nodiscard]] Tensor incoming_for(int64_t layer) const {
    return part_of(incoming_.at(layer % kSlots), {0, grads_[layer].own.size()});
  }

  void add_incoming(Executor& executor, int64_t layer) const {
    if (layer >= layers_ || !grads_[layer].own) return;
    executor.run(
        ScaleAdd{.x = incoming_for(layer), .addend = grads_[layer].own, .y = grads_[layer].own});
  }

  distributed::ProcessGroup group_;
  LateUpdate* late_;
  std::shared_ptr<Communicator> ranks_;
  int64_t layers_;
  /// By block. A quantised one has its scales and its codes.
  std::vector<std::vector<Exchange>> weights_;
  std::vector<Exchange> grads_;  ///< By block, unless they are frozen.
  /// A later micro-batch's sums over the ranks, which are then added to the earlier ones'.
  std::array<Tensor, kSlots> incoming_;
  std::array<std::unique_ptr<Event>, kSlots> arrived_;
  std::unique_ptr<Event> sent_;
};

}  // namespace

int64_t slot_granule(int ranks) {
  return std::lcm(kParameterGranule, 8 * kQuantizationBlock) * ranks;
}

std::shared_ptr<WeightStore> streamed_store(const Compute& compute, const Executor& executor,
                                            const distributed::ProcessGroup& shards,
                                            const ParameterTable& placed,
                                            const Weights::Buffers& buffers,
                                            const Optimizer& optimizer, LateUpdate* late) {
  return std::make_shared<StreamedStore>(compute, executor, shards, placed, buffers, optimizer,
                                         late);
}

}  // namespace kiln
