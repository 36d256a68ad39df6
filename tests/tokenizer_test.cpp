// What needs no reference. tests/python/test_tokenizer*.py compare with Hugging Face's tokenizers.

#include "tokenizer/tokenizer.h"

#include "support.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln::test {
namespace {

using testing::ElementsAre;
using Ids = std::vector<int32_t>;

/// Llama 2's kind, with tokens for the two bytes of "é".
Tokenizer small_sentencepiece() {
  return Tokenizer(read_hf_json(R"({
    "added_tokens": [{"id": 0, "content": "<s>", "special": true},
                     {"id": 1, "content": "</s>", "special": true}],
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [0]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": ["▁ a"],
              "vocab": {"<s>": 0, "</s>": 1, "▁": 2, "a": 3, "▁a": 4, "<0xC3>": 5, "<0xA9>": 6}}})",
                                "small"));
}

/// Byte tokens, with "aa" as 257, behind this pattern.
Tokenizer split_by(std::string_view pattern) {
  ParsedJson json = ParsedJson::parse(bytes_tokenizer_json());
  json["model"]["vocab"]["aa"] = 257;
  json["model"]["merges"].push_back("a a");
  const ParsedJson split{
      {"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}};
  const ParsedJson bytes{{"type", "ByteLevel"}, {"use_regex", false}};
  json["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {split, bytes}}};
  return Tokenizer(read_hf_json(json.dump(), "split"));
}

TEST(TextDecoder, StripsOneLeadingSpaceAndHoldsHalfACharacterBack) {
  const Tokenizer tokenizer = small_sentencepiece();
  const Ids ids = tokenizer.encode_prompt("a aé", false);
  ASSERT_THAT(ids, ElementsAre(0, 4, 4, 5, 6));
  TextDecoder decoder(tokenizer, true);
  std::vector<std::string> parts;
  for (const int32_t id : {0, 4, 4, 5, 7, -1, 6, 5}) parts.push_back(decoder.push({&id, 1}));
  EXPECT_THAT(parts, ElementsAre("", "a", " a", "", "", "", "é", ""));
  EXPECT_EQ(decoder.finish(), "\ufffd");
  EXPECT_EQ(tokenizer.decode(ids), "<s> a aé");
}

TEST(Tokenizer, WithNoSpellingsStillFramesDocumentsAndPrintsIds) {
  const Tokenizer ids = Tokenizer(10).for_trained_model();
  EXPECT_EQ(ids.document_start(), 9);
  EXPECT_EQ(ids.document_end(), std::nullopt);
  EXPECT_THAT(ids.stop_tokens(), ElementsAre(9));
  EXPECT_THAT(ids.encode_prompt("", false), ElementsAre(9));
  EXPECT_EQ(TextDecoder(ids).push(Ids{3, 12}), "3 12 ");
  expect_rejected([&] { std::ignore = ids.encode_prompt("a", false); }, {"no rules"});
}

TEST(Tokenizer, BytesStayBytesOnceTrained) {
  const TempFolder folder;
  Tokenizer::bytes().for_trained_model().save(folder / "");
  const Tokenizer saved = Tokenizer::read(folder / "");
  EXPECT_TRUE(saved.is_bytes());
  EXPECT_THAT(saved.encode_prompt("a", false), ElementsAre(256, 'a'));
  EXPECT_THAT(Tokenizer::bytes().encode_prompt("a", false), ElementsAre('a'));
}

TEST(LastCut, KeepsPunctuationWithItsNewlineAndFindsAFarCut) {
  const Tokenizer tokenizer = split_by(kLlama3Pattern);
  const BpeEncoder encoder = tokenizer.encoder(false, "");
  EXPECT_EQ(encoder.last_cut("one.\n\n123", 0), 3);
  EXPECT_EQ(encoder.last_cut("one.\n\n123", 4), 0);
  for (std::size_t tail = 240; tail < 520; ++tail)
    EXPECT_EQ(encoder.last_cut("世界。" + std::string(tail, '7'), 0), 6) << tail;
}

TEST(LastCut, FindsNoneForAnUnknownPattern) {
  const Tokenizer tokenizer = split_by(".{1,3}");
  EXPECT_EQ(tokenizer.encoder(false, "").last_cut("one two three", 0), 0);
}

TEST(BpeEncoder, TakesAMegabyteOfSpaces) {
  const Tokenizer tokenizer = split_by(kLlama3Pattern);
  const std::string text = std::string(1 << 20, ' ') + "aaa";
  const Ids ids = tokenizer.encode_prompt(text, false);
  EXPECT_EQ(ids.size(), text.size() - 1);
  EXPECT_TRUE(tokenizer.decode(ids) == text);
}

TEST(Utf8, ReplacesEachLongestStartOfACharacterOnce) {
  // An overlong form, a surrogate, a code point past U+10FFFF, and three bytes of four.
  EXPECT_EQ(repaired_utf8("\xe0\x80|\xed\xa0\x80|\xf4\x90|\xf0\x9f\x91|"), "��|���|��|�|");
  EXPECT_EQ(utf8_length("12345678é\xc3"), 10);
}

}  // namespace
}  // namespace kiln::test
