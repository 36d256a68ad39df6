#pragma once

#include "model/weight_source.h"
#include "system/file.h"

namespace kiln {

/// Where a parameter lies in one of llm.c's flat tensors.
struct LlmcPlace {
  Parameter parameter;
  Span span;  ///< With the token embedding's padding.
};

/// The parameters in llm.c's order: each kind for all layers, then the next kind. The first is the
/// token embedding, which has `stored_vocab` rows. A model that is not plain GPT-2 is refused.
[[nodiscard]] std::vector<LlmcPlace> llmc_layout(const Config& config, int64_t stored_vocab);

/// The elements of that layout.
[[nodiscard]] int64_t llmc_element_count(const Config& config, int64_t stored_vocab);
/// Reads that layout from a flat host tensor.
[[nodiscard]] WeightSource weights_from_llmc_layout(const Tensor& flat, const Config& config,
                                                    int64_t stored_vocab);
/// A parameter as a flat tensor that fills its place, with zeros for padding.
[[nodiscard]] Tensor padded_for_llmc(const Tensor& tensor, const LlmcPlace& place, DType dtype);

/// Opens versions 1, 3 (fp32) and 5 (bf16). It checks the header against the file's size, and reads
/// tensors when they are asked for.
[[nodiscard]] WeightSource open_llmc_model(const MappedFile& file);
void write_llmc_model(const WeightSource& weights, DType dtype, const Path& path,
                      IfTaken if_taken = IfTaken::kRefuse);

}  // namespace kiln
