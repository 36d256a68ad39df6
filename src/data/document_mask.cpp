#include "data/document_mask.h"

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {

DocumentMask::DocumentMask(const Tokenizer& tokenizer)
    : start_(tokenizer.document_start()), end_(tokenizer.document_end()) {
  if (!tokenizer.has_token_bytes() && tokenizer.vocab() != kGpt2Vocab)
    reject("--document-mask on needs to know the token that starts a document; give --tokenizer");
}

Batch DocumentMask::applied_to(Batch rows) const {
  rows.positions = host_tensor(rows.tokens.shape(), DType::kI32);
  rows.sequence_starts = host_tensor(rows.tokens.shape(), DType::kI32);
  const std::span<int32_t> tokens = elements<int32_t>(rows.tokens);
  const std::span<int32_t> positions = elements<int32_t>(rows.positions);
  const std::span<int32_t> starts = elements<int32_t>(rows.sequence_starts);
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    const auto t = static_cast<int32_t>(i % rows.tokens.cols());
    const bool begins = t == 0 || tokens[i] == start_ || tokens[i - 1] == end_;
    starts[i] = begins ? t : starts[i - 1];
    positions[i] = t - starts[i];
  }
  return rows;
}

}  // namespace kiln
