#include "cli/generation_flags.h"

#include <fmt/core.h>

#include "cli/process.h"
#include "infer/chat_request.h"
#include "infer/json_schema.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln::cli {

void ModelFlags::declare(Command& command) {
  command.section("The model");
  declare_model(command);
  declare_tokenizer(command, text);
  command.text("--chat-template", chat_template, "A Jinja file. Default: the model's own");
  command.text("--chat-template-kwargs", chat_template_kwargs,
               R"(The template's variables as JSON, such as {"enable_thinking": false})");
  command.toggle("--ignore-generation-config", ignore_generation_config,
                 "Do not take the sampling defaults from the model's generation_config.json");
}

void ModelFlags::declare_special_tokens(Command& command) {
  command.toggle("--special-tokens", text.reading.special_tokens,
                 "Read <|endoftext|> in a plain prompt as that token, which is the default");
  command.toggle("--no-special-tokens", no_special_tokens, "Read it as plain characters");
  command.exclude_each_other({"--special-tokens", "--no-special-tokens"});
}

ChatTemplate ModelFlags::open_chat_template(const Tokenizer& tokenizer) const {
  std::ignore = template_variables(chat_template_kwargs);
  return ChatTemplate(tokenizer,
                      chat_template.empty() ? std::nullopt : std::optional<Path>(chat_template));
}

AnswerSchema::AnswerSchema(const std::string& file, Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)) {
  if (file.empty()) return;
  const std::string text = read_plain_text(file, 16 * kLargestSchema);
  std::ignore = parse_json_object(text, file);
  demands_.schema = checked_schema(jinja::parse_json(text));
}

void AnswerSchema::constrain(CompletionRequest& request, const ChatTemplate* chat) {
  const auto reply = chat != nullptr && demands_.schema
                         ? serve::ReplyFormat::after(request.prompt, *chat, tokenizer_)
                         : serve::ReplyFormat();
  if (const std::optional<GrammarSource> grammar = serve::answer_grammar(demands_, reply)) {
    const GrammarCompiler& compiler =
        compilers_.try_emplace(request.stop_tokens, tokenizer_, request.stop_tokens).first->second;
    request.constraint = compiler.compile(*grammar);
  }
}

std::string read_plain_text(const std::string& file, std::size_t most_bytes) {
  std::string text;
  TextReader reader(file, {TextFormat::kPlain});
  while (std::optional<TextPiece> piece = reader.next()) {
    piece->clean();
    text += piece->bytes;
    if (text.size() > most_bytes) reject("{} has more than {} bytes", file, most_bytes);
  }
  return text;
}

void print_now(std::string_view text) {
  fmt::print("{}", text);
  flush_results();
}

}  // namespace kiln::cli
