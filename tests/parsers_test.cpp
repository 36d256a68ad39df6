// The fuzzer's targets on seeded damage, so that each run of the tests tries them too.

#include "fuzz/parsers.h"

#include <set>

#include "core/random.h"
#include "support.h"

namespace kiln::test {
namespace {

std::string damaged(std::string bytes, Random random) {
  uint64_t draws = 0;
  const auto below = [&](std::size_t limit) { return random.bits(draws++) % limit; };
  // Most of what steers a parser is near the start.
  const std::size_t place =
      below(below(2) == 0 ? bytes.size() : std::min<std::size_t>(bytes.size(), 48));
  const std::array<std::string_view, 6> awkward{
      "\xff\xff\xff\x7f", "\xff\xff\xff\xff", {"\0\0\0\x80", 4}, "99999999999999999999", "-", "\n"};
  const std::string_view word = awkward.at(below(awkward.size()));
  switch (below(4)) {
    case 0:
      return bytes.substr(0, place);
    case 1:
      return bytes.replace(place / 4 * 4, word.size(), word);
    case 2:
      return bytes.insert(place, word);
    default:
      bytes[place] = static_cast<char>(bytes[place] ^ (1 << below(8)));
      return bytes;
  }
}

TEST(Parsers, TakeTheirSamplesAndRefuseDamageOnlyWithAnInputError) {
  // Any bytes are text to the first. The others pass over a damaged record, and throw nothing.
  const std::set<std::string> never_refuse{"bpe", "best_model", "checksums", "rank_messages",
                                           "samples"};
  const TempFolder scratch;
  const Path folder = scratch / "samples";
  write_samples(folder);
  for (const Parser& parser : all_parsers()) {
    SCOPED_TRACE(parser.name);
    const std::string sample(MappedFile(folder / parser.file).text());
    int refused = 0;
    for (uint64_t seed = 0; seed < 200; ++seed) {
      const std::string bytes = damaged(sample, Random(seed, Purpose::kLab));
      EXPECT_NO_THROW(refused += parser.accepts(folder, bytes) ? 0 : 1) << "seed " << seed;
    }
    // Some damage leaves a valid file, such as a flipped bit in a weight, so not all is refused.
    EXPECT_EQ(refused == 0, never_refuse.contains(parser.name)) << refused << " were refused";
    EXPECT_TRUE(parser.accepts(folder, sample));
  }
}

}  // namespace
}  // namespace kiln::test
