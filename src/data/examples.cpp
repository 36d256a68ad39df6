#include "data/examples.h"

#include <algorithm>
#include <unordered_set>

#include "core/check.h"
#include "core/random.h"
#include "data/records.h"

namespace kiln {
namespace {

bool has_target(std::span<const uint8_t> scored) {
  return scored.size() > 1 && std::find(scored.begin() + 1, scored.end(), 1) != scored.end();
}

/// A set with the same tokenizer and the same counts of what was left out, and no examples.
Examples emptied(const Examples& from) {
  return {.tokenizer = from.tokenizer,
          .dropped = from.dropped,
          .unanswered = from.unanswered,
          .skipped = from.skipped,
          .fields = from.fields,
          .are_preferences = from.are_preferences};
}

void copy_example(const Examples& from, int64_t example, Examples& to) {
  const int64_t before = to.size();
  to.add(from.ids_of(example), from.scored_of(example), INT64_MAX, from.origins[example]);
  if (to.size() == before) return;
  to.is_cut.back() |= from.is_cut[example];
  if (!from.problems.empty()) to.problems.push_back(from.problems[example]);
  if (!from.is_desirable.empty()) to.is_desirable.push_back(from.is_desirable[example]);
}

/// For each example, whether its record is among `count` that are drawn from all over the set.
std::vector<bool> drawn_records(const Examples& examples, int64_t count) {
  const Random always_the_same(0, Purpose::kShuffle);
  const int64_t records = examples.records();
  std::vector<bool> is_drawn(examples.size());
  int64_t record = 0;
  for (int64_t i = 0; i < examples.size(); ++i) {
    is_drawn[i] = permuted(record, records, always_the_same) < count;
    record += examples.ends_record(i) ? 1 : 0;
  }
  return is_drawn;
}

ExampleSplit split_by(const Examples& examples, const std::vector<bool>& is_held_out) {
  ExampleSplit parts{
      emptied(examples),
      {.tokenizer = examples.tokenizer, .are_preferences = examples.are_preferences}};
  for (int64_t i = 0; i < examples.size(); ++i)
    copy_example(examples, i, is_held_out[i] ? parts.held_out : parts.train);
  return parts;
}

}  // namespace

std::string ExampleOrigin::place() const { return RawRecord{row, line}.place(file); }

std::span<const int32_t> Examples::ids_of(int64_t example) const {
  return {ids.begin() + offsets[example], ids.begin() + offsets[example + 1]};
}

std::span<const uint8_t> Examples::scored_of(int64_t example) const {
  return {scored.begin() + offsets[example], scored.begin() + offsets[example + 1]};
}

std::span<const int32_t> Examples::prompt_of(int64_t example) const {
  const std::span<const uint8_t> mask = scored_of(example);
  return ids_of(example).first(std::ranges::find(mask, 1) - mask.begin());
}

Span Examples::last_answer(int64_t example) const {
  const std::span<const uint8_t> marks = scored_of(example);
  const auto last = std::find(marks.rbegin(), marks.rend(), 1);
  const int64_t first = std::max<int64_t>(marks.rend() - std::find(last, marks.rend(), 0), 1);
  return {first, (marks.rend() - last) - first};
}

bool Examples::ends_record(int64_t example) const {
  return example + 1 == size() || !origins[example].is_known() ||
         origins[example] != origins[example + 1];
}

int64_t Examples::records() const {
  int64_t count = 0;
  for (int64_t i = 0; i < size(); ++i) count += ends_record(i) ? 1 : 0;
  return count;
}

void Examples::add(std::span<const int32_t> tokens, std::span<const uint8_t> targets, int64_t seq,
                   const ExampleOrigin& origin) {
  const int64_t kept = std::min(std::ssize(tokens) - 1, seq) + 1;
  if (!has_target(targets.first(kept))) {
    ++(has_target(targets) ? dropped : unanswered);
    return;
  }
  ids.insert(ids.end(), tokens.begin(), tokens.begin() + kept);
  scored.insert(scored.end(), targets.begin(), targets.begin() + kept);
  scored[offsets.back()] = 0;
  offsets.push_back(std::ssize(ids));
  is_cut.push_back(kept < std::ssize(tokens) ? 1 : 0);
  origins.push_back(origin);
}

void Examples::add_preference(const Example& chosen, const Example& rejected, int64_t seq,
                              const ExampleOrigin& origin) {
  const auto room_beside = [&](const Example& other) {
    return std::max(seq / 2, seq - std::ssize(other.ids) + 1);
  };
  Examples both;
  if (!chosen.ids.empty() && !rejected.ids.empty()) {
    both.add(chosen.ids, chosen.scored, room_beside(rejected), origin);
    both.add(rejected.ids, rejected.scored, room_beside(chosen), origin);
  }
  if (both.size() == 2) {
    append(both);
  } else {
    (both.dropped > 0 ? dropped : unanswered) += 2;
  }
}

void Examples::append(const Examples& other) {
  for (int64_t i = 0; i < other.size(); ++i) copy_example(other, i, *this);
  dropped += other.dropped;
  unanswered += other.unanswered;
  skipped += other.skipped;
}

ExampleCounts Examples::counts() const {
  ExampleCounts counts{.examples = size(),
                       .tokens = std::ssize(ids),
                       .dropped = dropped,
                       .unanswered = unanswered,
                       .skipped = skipped,
                       .fields = fields};
  const std::vector<int32_t>& stops = tokenizer.stop_tokens();
  for (int64_t i = 0; i < size(); ++i) {
    bool has_stop = false;
    for (int64_t at = offsets[i]; at < offsets[i + 1]; ++at) {
      if (scored[at] == 0) continue;
      ++counts.scored;
      has_stop = has_stop || std::binary_search(stops.begin(), stops.end(), ids[at]);
    }
    counts.cut += is_cut[i];
    counts.with_stop += has_stop ? 1 : 0;
    if (i % unit() == 0) counts.longest = std::max(counts.longest, positions_from(i));
  }
  return counts;
}

uint32_t Examples::fingerprint() const {
  uint32_t of_ids = crc32_of(bytes_of(std::span(ids)));
  for (const Problem& problem : problems) of_ids = crc32_of(problem.record, of_ids);
  if (!is_desirable.empty()) of_ids = crc32_of(bytes_of(std::span(is_desirable)), of_ids);
  return crc32_of(bytes_of(std::span(offsets)), crc32_of(bytes_of(std::span(scored)), of_ids));
}

ExampleSplit Examples::split(int64_t count) const {
  return split_by(*this, drawn_records(*this, count));
}

ExampleSplit Examples::split_without_copies(int64_t count) const {
  std::vector<bool> is_held_out = drawn_records(*this, count);
  std::unordered_set<std::string_view> trained;
  for (int64_t i = 0; i < size(); ++i) {
    if (!is_held_out[i]) trained.insert(bytes_of(ids_of(i)));
  }
  int64_t first = 0;
  bool has_its_own = false;
  for (int64_t i = 0; i < size(); ++i) {
    has_its_own = has_its_own || !trained.contains(bytes_of(ids_of(i)));
    if (!ends_record(i)) continue;
    if (!has_its_own) std::fill(is_held_out.begin() + first, is_held_out.begin() + i + 1, false);
    first = i + 1;
    has_its_own = false;
  }
  return split_by(*this, is_held_out);
}

Examples Examples::without(const Examples& other) const {
  std::unordered_set<std::string_view> known;
  for (int64_t i = 0; i < other.size(); ++i) known.insert(bytes_of(other.ids_of(i)));
  std::vector<bool> is_copy(size());
  for (int64_t i = 0; i < size(); ++i)
    is_copy[i] = known.contains(bytes_of(ids_of(i))) &&
                 (!are_preferences || known.contains(bytes_of(ids_of(i % 2 == 0 ? i + 1 : i - 1))));
  return split_by(*this, is_copy).train;
}

std::optional<std::string> describe_too_long(const Examples& examples, int64_t context,
                                             std::string_view flag) {
  const auto positions = [&](int64_t example) { return examples.positions_from(example); };
  int64_t too_long = 0;
  int64_t longest = 0;
  for (int64_t i = 0; i < examples.size(); i += examples.unit()) {
    too_long += positions(i) > context ? 1 : 0;
    if (positions(i) > positions(longest)) longest = i;
  }
  if (too_long == 0) return std::nullopt;
  return fmt::format(
      "{} has {} example(s) too long for the model's context of {} tokens; the longest, in {}, "
      "takes {}. Shorten or remove them, or give --seq {} to cut off their ends",
      flag, too_long, context, examples.origins[longest].place(), positions(longest), context);
}

void require_within_context(const Examples& examples, int64_t context, std::string_view flag) {
  if (const auto fault = describe_too_long(examples, context, flag)) reject("{}", *fault);
}

std::string describe(const ExampleCounts& counts, int64_t seq) {
  std::string text = fmt::format(
      "{} example{} of {} tokens in all, of which {} are scored ({:.1f}%)\n"
      "the stop token is trained in {} of them",
      counts.examples, counts.examples == 1 ? "" : "s", counts.tokens, counts.scored,
      100.0 * static_cast<double>(counts.scored) /
          static_cast<double>(std::max<int64_t>(counts.tokens, 1)),
      counts.with_stop);
  text +=
      counts.cut + counts.dropped == 0
          ? fmt::format("\nnone is cut: the longest takes {} of {} positions", counts.longest, seq)
          : fmt::format(
                "\ntoo long for --seq {}: {} cut, and {} dropped, since nothing scored fits", seq,
                counts.cut, counts.dropped);
  if (counts.unanswered > 0)
    text += fmt::format("\nleft out for having no answer to score: {}", counts.unanswered);
  if (counts.skipped > 0) text += fmt::format("\nbad records skipped: {}", counts.skipped);
  if (!counts.fields.summary.empty()) text += "\n" + counts.fields.summary;
  return text;
}

}  // namespace kiln
