#pragma once

#include <optional>

// Chats and pairs of prompt and completion, as tokens with a mask of those that count in the loss.

#include "core/numeric.h"
#include "data/example_options.h"
#include "data/field_use.h"
#include "data/options.h"

namespace kiln {

/// The record that an example comes from.
struct ExampleOrigin {
  std::string file{};
  int64_t row = 0;   ///< From 1, or 0 in JSON Lines, where the line says it all.
  int64_t line = 0;  ///< From 1, or 0 in a file that has no lines.

  [[nodiscard]] bool is_known() const { return row > 0 || line > 0; }
  /// Such as "a.csv, row 3".
  [[nodiscard]] std::string place() const;
  bool operator==(const ExampleOrigin&) const = default;
};

/// What rewards may know of a record whose answer the model writes itself.
struct Problem {
  std::string prompt{};                 ///< The words of its last turn.
  std::optional<std::string> answer{};  ///< The right one.
  std::string record{};                 ///< As JSON.
};

/// Of the examples in a set.
struct ExampleCounts {
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t scored = 0;
  int64_t cut = 0;        ///< Examples that were longer than a row, and lost their end.
  int64_t with_stop = 0;  ///< Examples in which a stop token is scored.
  int64_t longest =
      0;  ///< The most positions that one takes, or one preference. A last token takes none.
  // The counts below are of what is not in the set.
  int64_t dropped = 0;     ///< The cut would have left nothing scored.
  int64_t unanswered = 0;  ///< They had nothing to score, such as an empty answer.
  int64_t skipped = 0;     ///< Bad records.
  FieldUse fields{};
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
  /// By example. The examples of one record follow each other.
  std::vector<ExampleOrigin> origins{};
  int64_t dropped = 0, unanswered = 0, skipped = 0;
  FieldUse fields{};
  /// Examples 2i and 2i + 1 are the chosen and the rejected answer of one record.
  bool are_preferences = false;
  /// By example, if the records are problems. Then an example's own answer is only a stand-in.
  std::vector<Problem> problems{};
  std::vector<uint8_t> is_desirable{};  ///< By example, if the records are labelled.

  [[nodiscard]] int64_t size() const { return std::ssize(offsets) - 1; }
  [[nodiscard]] std::span<const int32_t> ids_of(int64_t example) const;
  [[nodiscard]] std::span<const uint8_t> scored_of(int64_t example) const;
  /// An example up to its first scored token.
  [[nodiscard]] std::span<const int32_t> prompt_of(int64_t example) const;
  /// The last run of scored tokens, by their places in the example.
  [[nodiscard]] Span last_answer(int64_t example) const;
  /// So many examples that follow each other must share a row.
  [[nodiscard]] int64_t unit() const { return are_preferences ? 2 : 1; }
  /// The positions that the unit takes which starts at this example.
  [[nodiscard]] int64_t positions_from(int64_t example) const {
    return offsets[example + unit()] - offsets[example] - unit();
  }
  /// Whether an example is the last of its record. One of unknown origin is a record by itself.
  [[nodiscard]] bool ends_record(int64_t example) const;
  [[nodiscard]] int64_t records() const;

  /// Adds an example, cut to `seq` positions. One that has nothing scored is only counted.
  void add(std::span<const int32_t> tokens, std::span<const uint8_t> targets, int64_t seq,
           const ExampleOrigin& origin = {});
  /// Adds both examples or neither. If they do not fit `seq` together, the longer one is cut first.
  void add_preference(const Example& chosen, const Example& rejected, int64_t seq,
                      const ExampleOrigin& origin);
  void append(const Examples& other);

  [[nodiscard]] ExampleCounts counts() const;
  /// A CRC-32 of the ids, the mask, the bounds, the problems and the labels.
  [[nodiscard]] uint32_t fingerprint() const;
  /// Holds out `count` whole records from all over the set, always the same ones. Both parts keep
  /// their order, and `train` keeps the counts of what was left out.
  [[nodiscard]] ExampleSplit split(int64_t count) const;
  /// As `split`, but a record stays in `train` if that has a copy of each of its examples.
  [[nodiscard]] ExampleSplit split_without_copies(int64_t count) const;
  /// The examples of which `other` has no copy. A preference goes only if both of its examples do.
  [[nodiscard]] Examples without(const Examples& other) const;
};

struct ExampleSplit {
  Examples train, held_out;
};

/// Whether the files hold examples rather than text, by the first records of each. Records with a
/// text field and no example are text, unless `options` names other fields. A mixture is rejected.
/// A pipe can be read only once, so it counts as examples only if `options` names its fields.
[[nodiscard]] bool holds_examples(const std::vector<Path>& files, const TextOptions& reading,
                                  const ExampleOptions& options);

/// Whether the first record of the first file has a chosen and a rejected answer, and `options`
/// does not take just one of them.
[[nodiscard]] bool holds_preferences(const std::vector<Path>& files, const TextOptions& reading,
                                     const ExampleOptions& options);

/// Whether the first record of the first file has a prompt and no answer.
[[nodiscard]] bool holds_only_prompts(const std::vector<Path>& files, const TextOptions& reading,
                                      const ExampleOptions& options);

/// Whether the first record of the first file has all these fields.
[[nodiscard]] bool has_fields(const std::vector<Path>& files, const TextOptions& reading,
                              const std::vector<std::string>& names);

/// Reads and encodes the files on all cores, for rows of `seq` positions. `tokenizer` is the
/// model's own; for validation files, give that of the training set. The set may be empty.
[[nodiscard]] Examples read_examples(const std::vector<Path>& files, const Tokenizer& tokenizer,
                                     const TextOptions& reading, const ExampleOptions& options,
                                     int64_t seq);

/// Says which examples take more positions than the model's context has, if any do. `flag` names
/// the data.
[[nodiscard]] std::optional<std::string> describe_too_long(const Examples& examples,
                                                           int64_t context, std::string_view flag);
/// Rejects a set with such examples.
void require_within_context(const Examples& examples, int64_t context, std::string_view flag);

/// A few lines for people, with no newline at the end.
[[nodiscard]] std::string describe(const ExampleCounts& counts, int64_t seq);

}  // namespace kiln
