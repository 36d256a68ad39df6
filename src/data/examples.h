#pragma once

// Chats and pairs of prompt and completion, as tokens with a mask of those that count in the loss.

#include "data/options.h"
#include "tokenizer/chat_template.h"

namespace kiln {

/// How records become examples. An empty name of a field stands for the usual ones.
struct ExampleOptions {
  TrainOn train_on = TrainOn::kAssistant;
  std::string chat_template{};  ///< A file that takes the place of the model's template.
  std::string chat_date{};      ///< YYYY-MM-DD, or empty for today. A run must store a real one.
  std::string messages_field{}, prompt_field{}, input_field{}, completion_field{};
  std::string system_field{}, tools_field{};

  [[nodiscard]] bool names_fields() const {
    return !messages_field.empty() || !prompt_field.empty() || !completion_field.empty();
  }
};

/// Of the examples in a set.
struct ExampleCounts {
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t scored = 0;
  int64_t cut = 0;        ///< Those that lost their end, because they were longer than a row.
  int64_t with_stop = 0;  ///< Those in which a stop token is scored.
  int64_t longest = 0;    ///< The most positions that one takes, which is its tokens less one.
  // The rest are not in the set.
  int64_t dropped = 0;     ///< The cut would have left nothing scored.
  int64_t unanswered = 0;  ///< They had nothing to score, such as an empty answer.
  int64_t skipped = 0;     ///< Bad records.
};

struct ExampleSplit;

/// Each example has at least two tokens, and at least one that is scored.
struct Examples {
  /// The tokenizer to train and to save with. Its vocabulary may have grown; see `for_chat`.
  Tokenizer tokenizer{};
  std::vector<int32_t> ids{};
  std::vector<uint8_t> scored{};    ///< 1 where that token is a target.
  std::vector<int64_t> offsets{0};  ///< Example i is [offsets[i], offsets[i + 1]).
  std::vector<uint8_t> is_cut{};    ///< By example.
  int64_t dropped = 0, unanswered = 0, skipped = 0;

  [[nodiscard]] int64_t size() const { return std::ssize(offsets) - 1; }
  [[nodiscard]] std::span<const int32_t> ids_of(int64_t example) const;
  [[nodiscard]] std::span<const uint8_t> scored_of(int64_t example) const;

  /// Adds an example, cut to `seq` positions. One that has nothing scored is only counted.
  void add(std::span<const int32_t> tokens, std::span<const uint8_t> targets, int64_t seq);
  void append(const Examples& other);
  /// The same set, cut to rows of `seq` positions, for a caller that chooses `seq` by the lengths.
  [[nodiscard]] Examples cut_to(int64_t seq) const;

  [[nodiscard]] ExampleCounts counts() const;
  /// A CRC-32 of the ids, the mask and the bounds.
  [[nodiscard]] uint32_t fingerprint() const;
  /// Holds out `count` whole examples from all over the set, always the same ones. Both parts keep
  /// their order, and `train` keeps the counts of what was left out.
  [[nodiscard]] ExampleSplit split(int64_t count) const;
};

struct ExampleSplit {
  Examples train, held_out;
};

/// Whether the files hold examples rather than text, by the first records of each. Records with a
/// text field are text, unless `options` names other fields. A mixture is rejected. A pipe can be
/// read only once, so it counts as examples only if `options` names its fields.
[[nodiscard]] bool holds_examples(const std::vector<Path>& files, const TextOptions& reading,
                                  const ExampleOptions& options);

/// Reads and encodes the files on all cores, for rows of `seq` positions. `tokenizer` is the
/// model's own; for validation files, give that of the training set. The set may be empty.
[[nodiscard]] Examples read_examples(const std::vector<Path>& files, const Tokenizer& tokenizer,
                                     const TextOptions& reading, const ExampleOptions& options,
                                     int64_t seq);

/// A few lines for people, with no newline at the end.
[[nodiscard]] std::string describe(const ExampleCounts& counts, int64_t seq);

}  // namespace kiln
