#pragma once

#include "formats/gguf/dtype.h"
#include "model/weight_source.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// How the file's predictions for a sample text differ from those of its source.
struct ExportCheck {
  int64_t tokens = 0;
  double largest_difference = 0;  ///< Between two logits.
  double divergence = 0;          ///< Kullback-Leibler, in nats for each token.
  int64_t same_choices = 0;       ///< The places where both find the same token likeliest.
};

/// Writes a GGUF file and reads it back. It takes its name only if it predicts as its source does.
[[nodiscard]] ExportCheck export_gguf(const WeightSource& weights, const Tokenizer& tokenizer,
                                      gguf::Dtype dtype, const Path& path);

/// Writes the adapters of a model that has them apart, for llama.cpp's --lora.
void export_gguf_adapter(const WeightSource& weights, gguf::Dtype dtype, const Path& path);

}  // namespace kiln
