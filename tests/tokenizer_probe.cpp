// Says what a tokenizer makes of texts and ids, for the tests that compare it with Hugging Face's.
//
//   kiln_tokenizer_probe TOKENIZER REQUEST.json
//
// The request may hold "texts" and "prompts" to encode, "ids" to decode, "special" to match and
// show special tokens, "other" to compare with, and "save" or "save_trained" with a folder. The
// answer is JSON.

#include <cstdio>

#include "system/json.h"
#include "system/log.h"
#include "tokenizer/tokenizer.h"

namespace kiln {
namespace {

/// The text in pieces, cut wherever the encoder allows it after seeing a few more bytes.
Json in_pieces(BpeEncoder& encoder, std::string_view text) {
  std::vector<int32_t> ids;
  int64_t cuts = 0;
  for (std::size_t seen = 1; seen <= text.size(); ++seen) {
    const std::size_t cut = encoder.last_cut(text.substr(0, seen), seen < 8 ? 0 : seen - 8);
    if (cut == 0) continue;
    encoder.encode(text.substr(0, cut), ids, cuts++ > 0);
    text.remove_prefix(cut);
    seen = 0;
  }
  encoder.encode(text, ids, cuts > 0);
  return {{"ids", ids}, {"cuts", cuts}};
}

std::string streamed(TextDecoder decoder, const std::vector<int32_t>& ids) {
  std::string text;
  for (const int32_t id : ids) text += decoder.push({&id, 1});
  return text + decoder.finish();
}

Json or_null(std::optional<int32_t> id) { return id ? Json(*id) : Json(); }

Json answer(const Tokenizer& tokenizer, const ParsedJson& request) {
  Json result{{"vocab", tokenizer.vocab()},
              {"end_of_text", tokenizer.end_of_text()},
              {"bos", or_null(tokenizer.bos_token())},
              {"pad", or_null(tokenizer.pad_token())},
              {"stop_tokens", tokenizer.stop_tokens()},
              {"document_start", tokenizer.document_start()},
              {"document_end", or_null(tokenizer.document_end())},
              {"chat_templates", tokenizer.chat_templates()}};
  const bool special = request.value("special", true);
  BpeEncoder encoder = tokenizer.encoder(special, "");
  for (const std::string& text : request.value("texts", std::vector<std::string>())) {
    std::vector<int32_t> ids;
    encoder.encode(text, ids);
    result["ids"].push_back(ids);
    result["in_pieces"].push_back(in_pieces(encoder, text));
  }
  for (const std::string& text : request.value("prompts", std::vector<std::string>()))
    result["prompts"].push_back(tokenizer.encode_prompt(text, special));
  for (const auto& ids : request.value("ids", std::vector<std::vector<int32_t>>()))
    result["texts"].push_back(streamed(TextDecoder(tokenizer, !special), ids));
  if (request.contains("other"))
    result["same_ids"] = tokenizer.gives_same_ids(Tokenizer::read(request.value("other", "")));
  if (request.contains("save")) tokenizer.save(request.value("save", ""));
  if (request.contains("save_trained"))
    tokenizer.for_trained_model().save(request.value("save_trained", ""));
  return result;
}

}  // namespace
}  // namespace kiln

int main(int argc, char** argv) {
  kiln::log_to_stderr();
  try {
    const std::vector<std::string> args(argv, argv + argc);
    const kiln::MappedFile request(args.at(2));
    const kiln::Json answer = kiln::answer(kiln::Tokenizer::read(args.at(1)),
                                           kiln::parse_json_object(request.text(), args.at(2)));
    std::puts(answer.dump().c_str());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln_tokenizer_probe: %s\n", error.what());
    return 1;
  }
}
