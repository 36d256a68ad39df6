#pragma once

#include "model/weights.h"
#include "system/file.h"

namespace kiln {

/// The parameters in llm.c's order: each kind for all layers, then the next kind. The first is the
/// token embedding, which comes without its padding rows.
[[nodiscard]] std::vector<Parameter> in_llmc_order(const Weights& weights);

/// Their flat tensors as kiln writes them, where the token embedding has its padding.
[[nodiscard]] std::vector<Tensor> padded_in_llmc_order(const Weights& weights);

/// The elements of a model in llm.c's layout, whose token embedding has `stored_vocab` rows.
[[nodiscard]] int64_t llmc_element_count(const Config& config, int64_t stored_vocab);
/// Reads that layout from a flat host tensor.
[[nodiscard]] Weights weights_from_llmc_layout(const Tensor& flat, const Config& config,
                                               int64_t stored_vocab);

/// Checks the header against the file's size, and reads nothing else.
[[nodiscard]] Config read_llmc_config(const MappedFile& file);
/// Reads versions 1, 3 (fp32) and 5 (bf16).
[[nodiscard]] Weights read_llmc_model(const MappedFile& file);
void write_llmc_model(const Weights& weights, DType dtype, const Path& path);

}  // namespace kiln
