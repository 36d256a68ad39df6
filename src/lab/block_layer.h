#pragma once

#include "kiln/graphed_layer.h"
#include "model/weights.h"
#include "ops/plan.h"

namespace kiln::lab {

/// One block as a Layer. It takes and gives the residual stream and its pending branch. A block
/// that ends in a norm gives only the stream.
class BlockLayer {
 public:
  struct Saved {
    SavedBlock block;
  };

  /// With the first block of fresh weights.
  BlockLayer(Device& device, const Config& config, DType dtype);

  Tensors forward(Device& device, const Tensors& inputs, Saved& saved);
  Tensors backward(Device& device, const Tensors& output_grads, Saved& saved);

  [[nodiscard]] const Tensor& grads() const { return weights_.buffers.grads; }

 private:
  Executor executor_;
  Weights weights_;
};

struct BlockTiming {
  double eager_milliseconds = 0;
  double graphed_milliseconds = 0;
};

/// The wall time of a forward and a backward call, made directly and through a GraphedLayer.
[[nodiscard]] BlockTiming time_block(const Compute& compute, Config config, int64_t batch,
                                     int64_t seq, int64_t calls);

}  // namespace kiln::lab
