#include "data/examples.h"

#include <algorithm>

#include "core/check.h"
#include "core/random.h"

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
          .skipped = from.skipped};
}

void copy_example(const Examples& from, int64_t example, int64_t seq, Examples& to) {
  const int64_t before = to.size();
  to.add(from.ids_of(example), from.scored_of(example), seq);
  if (to.size() > before) to.is_cut.back() |= from.is_cut[example];
}

}  // namespace

std::span<const int32_t> Examples::ids_of(int64_t example) const {
  return {ids.begin() + offsets[example], ids.begin() + offsets[example + 1]};
}

std::span<const uint8_t> Examples::scored_of(int64_t example) const {
  return {scored.begin() + offsets[example], scored.begin() + offsets[example + 1]};
}

void Examples::add(std::span<const int32_t> tokens, std::span<const uint8_t> targets, int64_t seq) {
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
}

void Examples::append(const Examples& other) {
  for (int64_t i = 0; i < other.size(); ++i) copy_example(other, i, INT64_MAX, *this);
  dropped += other.dropped;
  unanswered += other.unanswered;
  skipped += other.skipped;
}

Examples Examples::cut_to(int64_t seq) const {
  Examples result = emptied(*this);
  for (int64_t i = 0; i < size(); ++i) copy_example(*this, i, seq, result);
  return result;
}

ExampleCounts Examples::counts() const {
  ExampleCounts counts{.examples = size(),
                       .tokens = std::ssize(ids),
                       .dropped = dropped,
                       .unanswered = unanswered,
                       .skipped = skipped};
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
    counts.longest = std::max(counts.longest, offsets[i + 1] - offsets[i] - 1);
  }
  return counts;
}

uint32_t Examples::fingerprint() const {
  const uint32_t of_ids = crc32_of(bytes_of(std::span(ids)));
  return crc32_of(bytes_of(std::span(offsets)), crc32_of(bytes_of(std::span(scored)), of_ids));
}

ExampleSplit Examples::split(int64_t count) const {
  ExampleSplit parts{emptied(*this), {tokenizer}};
  const Random always_the_same(0, Purpose::kShuffle);
  for (int64_t i = 0; i < size(); ++i) {
    const bool is_held_out = permuted(i, size(), always_the_same) < count;
    copy_example(*this, i, INT64_MAX, is_held_out ? parts.held_out : parts.train);
  }
  return parts;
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
  return text;
}

}  // namespace kiln
