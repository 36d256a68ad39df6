#pragma once

#include "model/config.h"
#include "model/prefix_sharing.h"
#include "ops/executor.h"
#include "ops/preference.h"

namespace kiln {

/// Rows of tokens with what is to be learned from them. Each tensor is (B, T), so that one graph
/// serves every step. `loss_weights` is fp32, and the others are int32.
struct Batch {
  Tensor tokens{};
  Tensor targets{};       ///< kNoTarget where a token is not scored.
  Tensor loss_weights{};  ///< The objective is Σ loss_weights · losses.
  // A row of several sequences has `positions` and `sequence_starts`. Without them, it is one
  // sequence from position 0.
  Tensor positions{};
  Tensor sequence_starts{};  ///< For each token, the place in its row where its sequence begins.
  /// In generation with a paged cache, each row is one token, and this has its sequence's pages.
  Tensor page_tables{};
  Tensor
      state_slots{};  ///< Beside `page_tables`: where each row's sequence has its recurrent states.

  /// Beside `page_tables`, if any row has an adapter of the model's bank: its number, or else 0.
  Tensor adapters{};
  PairPlanes pairs{};  ///< For training on preferences.
  /// With this, `tokens` and `positions` are those of the distinct tokens, (1, N).
  PrefixSharing sharing{};

  /// From a (2, B, T) tensor of tokens and then targets.
  [[nodiscard]] static Batch of_rows(const Tensor& rows);
  /// Views of one int32 tensor of `planes_shape`, which a single copy can move.
  [[nodiscard]] static Batch of_planes(const Tensor& planes);
  [[nodiscard]] static Shape planes_shape(int64_t rows, int64_t seq, bool packed,
                                          bool has_pairs = false) {
    return {(packed ? 5 : 3) + (has_pairs ? 4 : 0), rows, seq};
  }

  [[nodiscard]] bool is_packed() const { return static_cast<bool>(sequence_starts); }
  [[nodiscard]] Batch slice(int64_t first_row, int64_t rows) const;
};

/// Checks a host batch against the model, and copies it to another that has all of its tensors.
/// Loss weights may have either sign. If none are given, each scored token gets 1.
void prepare_batch(const Batch& given, const Config& config, const Batch& prepared);

/// Scales the loss weights of a prepared batch so that they add up to 1.
void normalise_loss_weights(const Batch& prepared);

/// A prepared and normalised copy of a host batch on the device. A dry run only takes the memory.
[[nodiscard]] Batch upload_batch(const Executor& executor, const Batch& host, const Config& config);

}  // namespace kiln
