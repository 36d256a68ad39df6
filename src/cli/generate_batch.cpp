#include <chrono>

#include "cli/generate.h"
#include "data/records.h"
#include "infer/request_json.h"

namespace kiln::cli {
namespace {

Json sample_json(const CompletionPart& answer, bool with_logprobs) {
  Json json{{"text", answer.text},
            {"tokens", Json::array()},
            {"finish_reason", finish_reason(answer.finish)}};
  for (const ScoredToken& token : answer.tokens) {
    json["tokens"].push_back(token.id);
    if (!with_logprobs) continue;
    json["logprobs"].push_back(token.logprob);
    json["top_logprobs"].push_back(token.likeliest);
  }
  return json;
}

void add_samples(CompletionRequest request, int64_t samples,
                 std::vector<CompletionRequest>& requests) {
  for (int64_t i = 0; i < samples; ++i, ++request.sampler.sample) requests.push_back(request);
}

/// The first sample, with all of them under `samples`.
Json with_samples(const Json& samples) {
  Json json = samples[0];
  json["samples"] = samples;
  return json;
}

/// Turns the records of --prompts into requests.
class PromptReader {
 public:
  PromptReader(const GenerateFlags& flags, const Tokenizer& tokenizer)
      : flags_(flags), tokenizer_(tokenizer) {}

  CompletionRequest read(const ParsedJson& record, int64_t sample) {
    const ParsedJson* prompt = find_field(record, "prompt");
    const ParsedJson* messages = find_field(record, "messages");
    if (messages != nullptr && messages->is_null()) messages = nullptr;
    if ((prompt != nullptr && prompt->is_string()) == (messages != nullptr))
      reject(R"(expected either a string in "prompt" or a list in "messages")");
    if (whole_field(record, "n", 1, INT32_MAX).value_or(1) != 1)
      reject("n is not read here; give --samples");
    CompletionRequest request = request_for({{}, tokenizer_.stop_tokens()}, flags_.answer, sample);
    if (messages != nullptr || flags_.chat) {
      std::vector<Message> chat = messages != nullptr
                                      ? messages_in(*messages)
                                      : std::vector<Message>{{"user", prompt->get<std::string>()}};
      if (chat.back().role == "assistant")
        reject(
            "its last message is the assistant's already; kiln eval --exact-match scores such "
            "chats");
      if (!flags_.system.empty() && chat[0].role != "system")
        chat.insert(chat.begin(), {"system", flags_.system});
      if (!chat_) chat_ = open_chat_template(tokenizer_, flags_.chat_template);
      request.prompt = chat_->prompt(chat);
      request.stop_tokens = chat_->stop_tokens();
    } else {
      if (!flags_.system.empty() || !flags_.chat_template.empty())
        reject("--system and --chat-template need --chat");
      request.prompt =
          tokenizer_.encode_prompt(prompt->get<std::string>(), flags_.text.reading.special_tokens);
    }
    if (flags_.no_stop) request.stop_tokens.clear();
    request.logprobs = flags_.logprobs;
    read_request_settings(record, request);
    return request;
  }

 private:
  const GenerateFlags& flags_;
  const Tokenizer& tokenizer_;
  std::optional<ChatTemplate> chat_;
};

template <class Work>
void at_place(const std::string& place, const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    reject("{}: {}", place, error.what());
  }
}

}  // namespace

void generate_for_file(const GenerateFlags& flags) {
  ModelSource model(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, TokenizerUse::kEncoding);
  Notices notices;
  const DataFile file =
      open_data_file(flags.prompts, {TextFormat::kJson}, {"prompt", "messages"}, notices);
  PromptReader reader(flags, tokenizer);
  std::vector<CompletionRequest> requests;
  std::vector<std::pair<std::string, ParsedJson>> places_and_ids;
  while (const std::optional<RecordBatch> batch = file.records->next()) {
    batch->for_each([&](const ParsedJson& record, const std::string& place) {
      at_place(place, [&] {
        add_samples(reader.read(record, std::ssize(requests)), flags.samples, requests);
      });
      places_and_ids.emplace_back(place, record.value("id", ParsedJson()));
    });
  }
  if (requests.empty()) reject("--prompts {} has no prompts", flags.prompts);
  BatchGenerator generator(flags.compute.open_for_generation(), model, tokenizer.vocab(),
                           limits_for(requests, flags.limits));
  for (std::size_t i = 0; i < requests.size(); i += flags.samples)
    at_place(places_and_ids[i / flags.samples].first, [&] { generator.check(requests[i]); });
  Json samples;
  complete_all(
      generator, tokenizer, requests, [&](std::size_t index, const CompletionPart& answer) {
        samples.push_back(sample_json(answer, flags.logprobs.has_value()));
        if (std::ssize(samples) < flags.samples) return;
        Json line = flags.samples > 1 ? with_samples(samples) : samples[0];
        if (const ParsedJson& id = places_and_ids[index / flags.samples].second; !id.is_null())
          line["id"] = Json::parse(id.dump());
        fmt::print("{}\n", to_line(line));
        std::fflush(stdout);
        samples.clear();
      });
}

void generate_samples(const GenerateFlags& flags, const ModelSource& model,
                      const Tokenizer& tokenizer, const CompletionRequest& request,
                      const std::string& opening) {
  if (flags.logprobs && !flags.compute.json) reject("--logprobs needs --json or --prompts");
  std::vector<CompletionRequest> requests;
  add_samples(request, flags.samples, requests);
  BatchGenerator generator(flags.compute.open_for_generation(), model, tokenizer.vocab(),
                           limits_for(requests, flags.limits));
  generator.check(request);
  if (flags.samples == 1 && !flags.compute.json) {
    fmt::print("{}", opening);
    const CompletionPart whole = complete(generator, tokenizer, request, print_now);
    fmt::print("\n");
    std::ignore = finish_reason(whole.finish);  // This throws if the model has failed.
    return;
  }
  const auto start = std::chrono::steady_clock::now();
  Json samples;
  double tokens = 0;
  complete_all(generator, tokenizer, requests,
               [&](std::size_t index, const CompletionPart& answer) {
                 samples.push_back(sample_json(answer, flags.logprobs.has_value()));
                 tokens += static_cast<double>(answer.tokens.size());
                 if (!flags.compute.json)
                   fmt::print("{}{}{}\n", index > 0 ? "---\n" : "", opening, answer.text);
               });
  if (!flags.compute.json) return;
  Json result = with_samples(samples);
  // The prompt is read within the same steps, so it has no time of its own.
  result["tokens_per_s"] =
      tokens / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  result["prefill_ms"] = nullptr;
  fmt::print("{}\n", to_line(result));
}

}  // namespace kiln::cli
