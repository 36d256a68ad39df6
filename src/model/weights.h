#pragma once

#include <optional>

#include "model/adapter_bank.h"
#include "model/layers/block.h"
#include "model/layers/layer_embeddings.h"
#include "model/weight_source.h"
#include "model/weight_store.h"

namespace kiln {

/// The memory behind one Layout. It is in the working precision, unless `LoadOptions` asks for
/// less.
struct Storage {
  Tensor flat{};
  /// The norms work in fp32 whatever the working precision. A scale near 1 has few bits left in
  /// bf16, and its error is the same for every token, so it does not average out. So unless `flat`
  /// is in fp32, they take their parameters from this copy of its vectors.
  Tensor fp32_vectors{};

  [[nodiscard]] static Storage allocate(const Executor& executor, const Layout& layout,
                                        DType dtype);
};

/// A model on the device, as views of its buffers.
struct Weights {
  struct Buffers {
    DType dtype = DType::kF32;  ///< The working precision, which activations and the cache have.
    Storage trainable{}, frozen{};
    Tensor grads{};        ///< Laid out like the trainable parameters.
    Fp8State fp8{};        ///< Empty unless the blocks train in FP8.
    Tensor dithered{};     ///< The result of Fp8Dither on those scales.
    Tensor frequencies{};  ///< The values of the model's RopeTable.
    /// If the family's norms multiply by 1 + weight: the trainable vectors and then the frozen
    /// ones, in fp32 and with 1 added.
    Tensor vectors_plus_one{};
    Tensor host_table{};  ///< The parameter with `is_on_host`, if there is one.
    /// If the frozen blocks' matrices are quantised, they are here, and `frozen` ends before them.
    QuantizedMatrix quantized{};
    /// For training LoRA's token rows: (vocabulary, rows), with a 1 where a token meets its own
    /// row. A product with it picks their share of a gradient.
    Tensor selector{};
    QuantizedMatrix quantized_head{};  ///< If it is set, logits come from this copy of the head.
    AdapterBank bank{};
    /// If it is set, the buffers hold only some blocks at a time, and the table says where.
    std::shared_ptr<WeightStore> store{};

    /// Allocates all but the trainable parameters, their gradients and the selector.
    [[nodiscard]] static Buffers allocate(const Executor& executor, const ParameterTable& table,
                                          DType dtype, bool in_fp8, bool frozen_in_bf16 = false);
    /// Takes the trainable parameters' gradients, and allocates the selector if they need it.
    void set_grads(const Executor& executor, const Config& config, Tensor gradients);
  };

  Weights(ParameterTable parameter_table, Buffers memory);

  [[nodiscard]] const Config& config() const { return table.config; }
  /// A parameter as it is stored, without its padding. It must not be quantised.
  [[nodiscard]] Param operator[](const Parameter& parameter) const;

  /// Zeroes all buffers, and fills in what is not a parameter.
  void clear(const Executor& executor) const;
  void upload(const Executor& executor, const Parameter& parameter, const Tensor& host) const;
  /// Renews what the passes read in the place of trainable parameters: `vectors_plus_one`, and
  /// LoRA's token rows in the frozen embedding and head. It must follow each change of those
  /// parameters.
  void refresh(Executor& executor) const;

  /// Views of `shape` that start where a parameter does, as the kernels take them.
  [[nodiscard]] Param operand_at(const Parameter& parameter, const Shape& shape) const;
  /// The same for a quantised matrix that starts at this offset of the frozen layout.
  [[nodiscard]] QuantizedMatrix quantized_at(int64_t offset, const Shape& shape) const;

  ParameterTable table;
  Buffers buffers;
  Param wte, wpe;
  Param head;                 ///< The same as `wte` if they are tied.
  Param wte_rows, head_rows;  ///< LoRA's token rows, if there are any. They are tied likewise.
  LayerEmbeddings layer_embeddings;
  std::vector<Block> blocks;
  Norm final_norm;
  float embedding_scale = 1;  ///< From the embedding to the residual stream as kiln keeps it.
};

struct LoadOptions {
  TrainableFilter trains = all_frozen;  ///< These parameters get gradients.
  std::optional<DType> grad_dtype{};    ///< The default is the working precision.
  /// Without them, `trains` only says which parameters stay in the working precision.
  bool has_grads = true;
  bool fp8 = false;
  /// Keeps the frozen matrices and embeddings in bf16, under a working precision of fp32. Only the
  /// CPU's forward pass takes that, so it excludes gradients.
  bool frozen_in_bf16 = false;
  bool int8_head = false;            ///< Adds a `quantized_head`, whose rows must be whole blocks.
  std::vector<WeightSource> bank{};  ///< The adapters for `Buffers::bank`.
};

/// Brings a model to the device, one tensor at a time. A dry run only takes the memory.
[[nodiscard]] Weights load_weights(const Executor& executor, const WeightSource& source,
                                   DType dtype, const LoadOptions& options = {});

}  // namespace kiln
