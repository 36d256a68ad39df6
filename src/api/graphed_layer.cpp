#include "kiln/graphed_layer.h"

#include <algorithm>
#include <list>
#include <map>
#include <optional>

#include "core/check.h"

namespace kiln {
namespace {

using PassFunction = std::function<Tensors(Device&, const Tensors&, void*)>;

std::string signature_of(const Tensors& tensors) {
  std::string signature;
  for (const Tensor& tensor : tensors) {
    signature += fmt::format("[{} {}]", to_string(tensor.dtype()), to_string(tensor.shape()));
  }
  return signature;
}

/// Empty tensors stay empty, here and in `copy_all`.
Tensors allocate_like(Device& device, const Tensors& tensors) {
  Tensors fresh;
  for (const Tensor& tensor : tensors) {
    fresh.push_back(tensor ? device.allocate(tensor.shape(), tensor.dtype()) : Tensor());
  }
  return fresh;
}

void copy_all(Device& device, const Tensors& from, const Tensors& to) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    if (from[i]) device.copy(from[i], to[i]);
  }
}

/// One pass as a graph, with the fixed buffers that it reads and writes.
class RecordedPass {
 public:
  RecordedPass(Device& device, const PassFunction& pass, const Tensors& inputs, void* saved)
      : signature_(signature_of(inputs)),
        inputs_(allocate_like(device, inputs)),
        graph_(device.record([&] { outputs_ = pass(device, inputs_, saved); })) {}

  [[nodiscard]] const std::string& signature() const { return signature_; }

  Tensors replay(Device& device, const Tensors& inputs) const {
    copy_all(device, inputs, inputs_);
    graph_.replay();
    Tensors results = allocate_like(device, outputs_);
    copy_all(device, outputs_, results);
    return results;
  }

 private:
  std::string signature_;
  Tensors inputs_, outputs_;
  Graph graph_;
};

struct Recording {
  CUstream_st* stream = nullptr;
  std::shared_ptr<void> saved;  ///< The layer's own. Callbacks may refer to it, so it stays put.
  std::unique_ptr<RecordedPass> forward, backward;
};

/// A recording is outstanding while a Saved shares it with the cache.
bool is_idle(const std::shared_ptr<Recording>& recording) { return recording.use_count() == 1; }

/// Past this many shapes the warm-up counts start over, so that they stay bounded too.
constexpr std::size_t kMaxCountedShapes = 1024;

}  // namespace

struct GraphedLayer::State {
  std::unique_ptr<RecordedPass> record(Device& device, const PassFunction& pass,
                                       std::string_view pass_name, const Tensors& inputs,
                                       void* saved) const {
    try {
      return std::make_unique<RecordedPass>(device, pass, inputs, saved);
    } catch (const std::exception& error) {
      fail("cannot record the {} pass of '{}': {}", pass_name, options.name, error.what());
    }
  }

  bool is_warm(const std::string& signature) {
    if (warmups.size() > kMaxCountedShapes) warmups.clear();
    int& calls = warmups[signature];
    if (calls >= options.warmup_calls) return true;
    ++calls;
    return false;
  }

  bool make_room() {
    if (recordings.size() < options.max_recordings) return true;
    const auto oldest = std::find_if(recordings.begin(), recordings.end(), is_idle);
    if (oldest == recordings.end()) return false;
    recordings.erase(oldest);
    return true;
  }

  /// An idle recording for these inputs, or null if the call must run eagerly.
  std::shared_ptr<Recording> acquire(Device& device, const Tensors& inputs) {
    if (!device.is_gpu() || device.is_recording()) return nullptr;
    const std::string signature = signature_of(inputs);
    const auto found = std::find_if(recordings.begin(), recordings.end(), [&](const auto& r) {
      return is_idle(r) && r->stream == device.stream() && r->forward->signature() == signature;
    });
    if (found != recordings.end()) {
      recordings.splice(recordings.end(), recordings, found);
      return recordings.back();
    }
    if (!is_warm(signature) || !make_room()) return nullptr;
    auto recording = std::make_shared<Recording>();
    recording->stream = device.stream();
    recording->saved = layer.make_saved();
    recording->forward = record(device, layer.forward, "forward", inputs, recording->saved.get());
    ++counts.recorded;
    return recordings.emplace_back(std::move(recording));
  }

  Erased layer;
  GraphedLayerOptions options;
  std::list<std::shared_ptr<Recording>> recordings{};  ///< The least recently used first.
  std::map<std::string, int> warmups{};
  Counts counts{};
};

GraphedLayer::GraphedLayer(Erased layer, GraphedLayerOptions options)
    : state_(new State{std::move(layer), std::move(options)}) {}
GraphedLayer::GraphedLayer(GraphedLayer&&) noexcept = default;
GraphedLayer& GraphedLayer::operator=(GraphedLayer&&) noexcept = default;
GraphedLayer::~GraphedLayer() = default;

Tensors GraphedLayer::forward(Device& device, const Tensors& inputs, Saved& saved) {
  saved = {};
  if (const std::shared_ptr<Recording> recording = state_->acquire(device, inputs)) {
    ++state_->counts.replayed;
    saved.recording_ = recording;
    return recording->forward->replay(device, inputs);
  }
  ++state_->counts.eager;
  saved.eager_ = state_->layer.make_saved();
  return state_->layer.forward(device, inputs, saved.eager_.get());
}

Tensors GraphedLayer::backward(Device& device, const Tensors& output_grads, Saved& saved) {
  if (saved.eager_) {
    const Saved spent = std::exchange(saved, {});
    return state_->layer.backward(device, output_grads, spent.eager_.get());
  }
  const auto recording = std::static_pointer_cast<Recording>(saved.recording_);
  if (!recording) reject("'{}': backward needs a forward call of its own", state_->options.name);
  if (recording->backward && recording->backward->signature() != signature_of(output_grads)) {
    reject("'{}': backward was recorded for {}, and now got {}", state_->options.name,
           recording->backward->signature(), signature_of(output_grads));
  }
  saved = {};
  if (!recording->backward) {
    // A failed attempt may have used up what the layer saved, so it leaves the cache meanwhile.
    state_->recordings.remove(recording);
    recording->backward = state_->record(device, state_->layer.backward, "backward", output_grads,
                                         recording->saved.get());
    state_->recordings.push_back(recording);
  }
  return recording->backward->replay(device, output_grads);
}

GraphedLayer::Counts GraphedLayer::counts() const {
  Counts counts = state_->counts;
  counts.cached = state_->recordings.size();
  return counts;
}

}  // namespace kiln
