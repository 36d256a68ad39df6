#pragma once

#include "formats/model_source.h"
#include "kiln/model.h"

namespace kiln::lm {

struct Tokenizer::State {
  kiln::Tokenizer tokenizer;
  std::optional<Path> template_file{};
  std::string template_kwargs{};  ///< A JSON object, or empty.
};

struct Model::State {
  ModelSource source;
  kiln::Tokenizer tokenizer;
};

/// Lets the public classes of this folder reach each other's state.
struct Access {
  [[nodiscard]] static Tokenizer tokenizer(const kiln::Tokenizer& tokenizer);
  [[nodiscard]] static const Model::State& state(const Model& model) { return *model.state_; }
};

}  // namespace kiln::lm
