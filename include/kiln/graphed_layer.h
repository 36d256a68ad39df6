#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kiln/device.h"

namespace kiln {

using Tensors = std::vector<Tensor>;

/// Anything with a forward and a backward pass. `forward` leaves what `backward` needs in a
/// `Saved`. `backward` takes the outputs' gradients, adds to the layer's own, and returns the
/// inputs'.
template <class L>
concept Layer = requires(L layer, Device& device, const Tensors& tensors, typename L::Saved saved) {
  { layer.forward(device, tensors, saved) } -> std::convertible_to<Tensors>;
  { layer.backward(device, tensors, saved) } -> std::convertible_to<Tensors>;
};

struct GraphedLayerOptions {
  std::string name = "layer";  ///< For error messages.
  int warmup_calls = 2;        ///< Eager calls for each input shape, before it is recorded.
  /// One recording serves one input shape and one outstanding call. The least recently used makes
  /// way for a new one. When all are outstanding, further calls run eagerly.
  std::size_t max_recordings = 8;
};

/// Runs a layer from CUDA graphs, with the same results. It is a Layer itself.
///
/// After the warm-up, the layer's host code runs only to record. So its parameters must stay at
/// their addresses, and what changes between calls must go through `launch_node`.
class GraphedLayer {
 public:
  /// Holds one forward call's recording until its backward call, or until it is dropped.
  class Saved {
    friend class GraphedLayer;
    std::shared_ptr<void> eager_;
    std::shared_ptr<void> recording_;
  };

  struct Counts {
    std::size_t eager = 0;     ///< Forward calls that ran the layer's own code.
    std::size_t replayed = 0;  ///< Forward calls that replayed a graph.
    std::size_t recorded = 0;  ///< Forward graphs ever recorded.
    std::size_t cached = 0;    ///< Recordings now held.
  };

  /// The layer must outlive the wrapper.
  template <Layer L>
  GraphedLayer(L& layer, GraphedLayerOptions options)
      : GraphedLayer(
            Erased{[] { return std::make_shared<typename L::Saved>(); },
                   [&layer](Device& device, const Tensors& inputs, void* saved) -> Tensors {
                     return layer.forward(device, inputs, *static_cast<typename L::Saved*>(saved));
                   },
                   [&layer](Device& device, const Tensors& grads, void* saved) -> Tensors {
                     return layer.backward(device, grads, *static_cast<typename L::Saved*>(saved));
                   }},
            std::move(options)) {}
  GraphedLayer(GraphedLayer&& other) noexcept;
  GraphedLayer& operator=(GraphedLayer&& other) noexcept;
  ~GraphedLayer();

  /// The results are the caller's own: later calls do not overwrite them.
  Tensors forward(Device& device, const Tensors& inputs, Saved& saved);
  Tensors backward(Device& device, const Tensors& output_grads, Saved& saved);

  [[nodiscard]] Counts counts() const;

 private:
  struct Erased {
    std::function<std::shared_ptr<void>()> make_saved;
    std::function<Tensors(Device&, const Tensors&, void*)> forward, backward;
  };
  struct State;
  GraphedLayer(Erased layer, GraphedLayerOptions options);

  std::unique_ptr<State> state_;
};

}  // namespace kiln
