#pragma once

#include "data/token_stream.h"
#include "ops/executor.h"

namespace kiln::lab {

struct CaseShape {
  int64_t batch = 8;
  int64_t seq = 1024;
  int64_t channels = 768;
  int64_t heads = 12;
  int64_t vocab = 50257;
  int64_t layers = 12;  ///< Sizes the optimizer's ops and `decode_model`.
  DType dtype = DType::kF32;
  DType grad_dtype = DType::kF32;
  bool accumulate = false;
  // Left at 0, these three are GPT-2's.
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t mlp = 0;
  // A mixture has so many experts, of which a token picks some. Each is as wide as `channels`, or
  // as `mlp` if that is given.
  int64_t experts = 5;
  int64_t picks = 2;
  const TokenStream* text = nullptr;  ///< Real tokens. Without them, ids follow Zipf's law.
};

/// An op at one of the sizes that the model runs it, on random inputs.
struct Case {
  std::string_view op;
  std::string_view
      kernel;  ///< The op's name, or "residual" or "rmsnorm" for those forms of "layernorm".
  std::string_view label;  ///< Tells a kernel's cases apart.
  /// Allocates through the executor, and runs any forward op whose results the case needs.
  std::function<Op(Executor&, const CaseShape&)> make;
};

/// The cases that the files in lab/cases register, by kernel name.
[[nodiscard]] const std::vector<Case>& all_cases();

/// The cases of one kernel, or all for an empty name. An unknown name gets a list of the known
/// ones.
[[nodiscard]] std::vector<Case> cases_named(std::string_view kernel);

}  // namespace kiln::lab
