// The fuzzer's targets on seeded damage, so that each run of the tests tries them too.

#include "fuzz/parsers.h"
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

TEST(Parsers, TakeTheirSamplesAndMeetDamageWithAnInputError) {
  const TempFolder scratch;
  const Path folder = scratch / "samples";
  write_samples(folder);
  for (const Parser& parser : all_parsers()) {
    SCOPED_TRACE(parser.name);
    const std::string sample(MappedFile(folder / parser.file).text());
    for (uint64_t seed = 0; seed < 200; ++seed) {
      const std::string bytes = damaged(sample, Random(seed, Purpose::kLab));
      EXPECT_NO_THROW(std::ignore = parser.accepts(folder, bytes)) << "seed " << seed;
    }
    EXPECT_TRUE(parser.accepts(folder, sample));
  }
}

}  // namespace
}  // namespace kiln::test
