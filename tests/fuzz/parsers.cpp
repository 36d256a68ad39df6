#include "parsers.h"

#include <fstream>
#include <sstream>

#include "chat_template.h"
#include "core/host_tensor.h"
#include "cpu/backend.h"
#include "data/hellaswag.h"
#include "data/paths.h"
#include "data/records.h"
#include "data/shard_tokenizer.h"
#include "data/token_stream.h"
#include "formats/best_model.h"
#include "formats/hf_model.h"
#include "formats/llmc_model.h"
#include "formats/peft.h"
#include "formats/run_files.h"
#include "lab/verify.h"
#include "llmc/checkpoint.h"
#include "llmc/descriptor.h"
#include "llmc/options.h"
#include "ops/outlier_check.h"
#include "rank_messages.h"
#include "report/page.h"
#include "serve/openai.h"
#include "settings/config_file.h"
#include "system/utf8.h"
#include "tokenizer/hf_tokenizer.h"
#include "tokenizer/pretokenizer.h"

namespace kiln::test {
namespace {

using namespace std::string_literals;

const Config kTiny{.layers = 1, .heads = 1, .channels = 2, .context = 8, .vocab = 5};
constexpr std::string_view kText = "It's the 12 théâtres\r\n\n  of 世界 <|endoftext|>\n";
constexpr std::string_view kMerges = "#version: 0.2\nt h\nth e\nĠ the\n";

std::string text_of(const Path& file) { return std::string(MappedFile(file).text()); }

std::string vocab_json() {
  ParsedJson vocab = ParsedJson::parse(bytes_tokenizer_json())["model"]["vocab"];
  vocab.update({{"th", 257}, {"the", 258}, {"Ġthe", 259}});
  return vocab.dump();
}

Compute on_cpu() {
  static const std::shared_ptr<Backend> backend = cpu::make_backend();
  return {backend};
}

std::vector<TokenStream> small_shards() {
  return {2, TokenStream(host_tensor({9}, DType::kI32), 1)};
}

void use_tokenizer(const Path& file) {
  const Tokenizer tokenizer = Tokenizer::read(file);
  std::vector<int32_t> tokens{tokenizer.end_of_text()};
  if (tokenizer.can_encode()) tokenizer.encoder(true, "").encode(kText, tokens);
  std::ignore = tokenizer.decode(tokens);
}

/// Any bytes must come back whole, and a cut at a word boundary must change no token.
void encode_and_decode(const Path& file) {
  static const Tokenizer tokenizer = Tokenizer::read(file.parent_path() / "old" / kVocabName);
  static BpeEncoder encoder = tokenizer.encoder(false, "");
  const std::string text = text_of(file);
  const std::size_t cut = last_word_boundary(text, 0, false);
  std::vector<int32_t> whole;
  std::vector<int32_t> in_parts;
  encoder.encode(text, whole);
  encoder.encode(text.substr(0, cut), in_parts);
  encoder.encode(text.substr(cut), in_parts);
  if (whole != in_parts || tokenizer.decode(whole) != text) fail("\"{}\" changed", escaped(text));
  Utf8Stream stream;
  std::string bytewise;
  for (const char byte : text) bytewise += stream.push({&byte, 1});
  if (bytewise + stream.finish() != repaired_utf8(text))
    fail("\"{}\" streams otherwise", escaped(text));
}

void read_data(const Path& file) {
  static const Tokenizer tokenizer = Tokenizer::bytes();
  std::ignore = TokenStream({file}, tokenizer, 1000).fingerprint();
}

/// Goes on past bad records, so that the readers' ways of finding the next one are tried too.
void read_records(const Path& file) {
  Notices notices;
  const DataFile data = open_data_file(file, {}, {"text"}, notices);
  while (const auto batch = data.records ? data.records->next() : std::nullopt)
    batch->for_each([](const ParsedJson&, const std::string&) {}, [](const InputError&) {});
}

/// The file holds a glob for the two files in the folder `old` beside it.
void expand_glob(const Path& file) {
  const std::string pattern = text_of(file).substr(0, 100);
  // With a dot, it might climb out of that folder.
  if (pattern.find_first_of(".\0"s) == std::string::npos)
    std::ignore = expand_paths({file.parent_path().string() + "/old/" + pattern}, "");
}

void read_questions(const Path& file) {
  static const Tokenizer tokenizer = Tokenizer::bytes();
  std::ignore = read_hellaswag(file, tokenizer, {1, 1, 1, 8, 257});
}

void read_whole_checkpoint(const Path& file) {
  const Snapshot snapshot = read_checkpoint(file.parent_path()).snapshot;
  for (const Snapshot::Part part : snapshot.parts())
    std::ignore = HostWeights(snapshot.weights(part));
}

void read_adapter(const Path& file) {
  std::ignore = AdapterBase::read(file.parent_path(), "");
  const StoredAdapter adapter(file.parent_path(), kTiny);
  for (const Parameter& parameter : ParameterTable(adapter.config()).parameters) {
    if (adapter.has(parameter)) std::ignore = adapter.read(parameter);
  }
}

void resume_llmc(const Path& file) {
  const llmc::SavedRun saved = llmc::read_checkpoint(file.parent_path(), 1, 0, 1);
  if (saved.ranks != 1) return;
  std::ignore = HostWeights(saved.snapshot.weights());
  llmc::SampleLoader loader(small_shards(), 2, true);
  loader.go_to(saved.bookmark.loader, "");
  loader.next(host_tensor({40}, DType::kI32), host_tensor({40}, DType::kI32));
}

std::vector<std::string> words_of(const Path& file) {
  std::istringstream text(text_of(file));
  return {std::istream_iterator<std::string>(text), {}};
}

std::string llmc_file(std::initializer_list<int32_t> words, const std::string& body) {
  LlmcHeader header;
  std::copy(words.begin(), words.end(), header.words.begin());
  return std::string(header.bytes()) + body;
}

void write_text_samples(const Path& folder) {
  const std::string checksum(bytes_of_value(mark_of(Tokenizer::bytes(), "").checksum));
  const std::map<std::string, std::string> files{
      {"bytes", std::string(kText)},
      {"text.txt", std::string(kText)},
      {"utf16.txt", "\xff\xfe\x61\0\r\0\n\0\x3d\xd8\x00\xde"s},
      {"text.gz", "\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\xc8\x04\0\xac\x2a\x93\xd8\x02\0\0\0"s},
      {"text.zst", "\x28\xb5\x2f\xfd\x20\x02\x11\0\0hi"s},
      {"lines", "{\"text\": \"a\\n\\u00e9\", \"id\": [1]}\n\n{\"text\": \"b\"}\n"},
      {"array", R"( [{"id": NaN, "text": "a\"]"}, {"text": "b", "more": [{}]}] )"},
      {"spread.json", "{\n \"text\": \"a\"\n}\n{\n \"text\": null\n}\n"},
      {"table.csv", "Title;\r\n\r\nid;Text\r\n1;\"a\r\n\"\"b\"\"\"\r\n2;5\" disk\r\n"},
      {"text.bz2",
       "\102\132\150\071\061\101\131\046\123\131\232\211\264\042\000\000\000\001\000\000\140"
       "\040\000\041\000\202\261\167\044\123\205\011\011\250\233\102\040"s},
      {"table.zip",
       "\120\113\003\004\024\000\000\000\000\000\000\000\041\000\110\266\203\324\006\000\000"
       "\000\006\000\000\000\005\000\000\000\141\056\143\163\166\164\145\170\164\012\142\120"
       "\113\001\002"s},
      {"marked.bin", llmc_file({20240520, 1, 1}, "\1\0"s)
                         .replace(512, 21, "kiln\1\0\0\0\1\1\0\0"s + checksum + "bytes")},
      {"glob", "**/[m-v]*n"},
      {"shard.bin", llmc_file({20240520, 1, 2}, "\1\0\2\0"s)},
      {"wide.bin", llmc_file({20240801, 7, 1}, "\1\0\0\0"s)},
      {"bare.bin", "\1\0\2\0"s},
      {"tokenizer.bin", llmc_file({20240328, 2, 2, 1}, "\2hi\1!")},
      {"old/vocab.json", vocab_json()},
      {"old/merges.txt", std::string(kMerges)},
      {"questions.jsonl", R"({"ctx": "a b", "endings": ["c", "d", "e", "f"], "label": 1})"},
      {"questions.bin",
       llmc_file({20240522, 1, 1, 30},
                 "\xff\xff\x1e\0\0\0\1\0\4\0\1\0a\0\1\0b\0\1\0c\0\1\0d\0\1\0e\0"s)},
      {"debug_state.bin",
       llmc_file({20240327, 1, 1, 1},
                 std::string(4 * (3 + kTiny.vocab + kTiny.parameter_count()), '\0'))},
      {"index.json", R"({"weight_map": {"a": "one.safetensors"}})"},
      {"run/metrics.jsonl",
       "{\"step\":1,\"loss\":2.5,\"ms\":3}\n{\"step\":2,\"loss\":2,\"val_loss\":1e3}\n"},
      {"run/samples.jsonl", "{\"step\":1,\"text\":\"<b>\",\"prompt\":\"<\"}\n"},
      {"run/best_00000001/best.json",
       R"({"version": 1, "step": 1, "val_loss": 2.5, "validation": "a"})"},
      {"config.toml", "data = ['a', \"b\\u00e9\"] # c\nval_every = 1_0\nlr = 1e-3\nraw = true\n"},
      {"rank_messages.bin", sample_rank_messages()},
      {"request.json",
       R"({"prompt": ["a", [1, 2]], "n": 2, "stop": ["b"], "top_p": 0.5, "echo": true, "stream_options": {}})"},
      {"reply",
       R"(<think>a</think> <tool_call>{"name": "f", "arguments": {"a": [1, 'b']}}</tool_call>)"
       R"(<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>[TOOL_CALLS]f[ARGS]{"a": None})"
       R"(<function_calls>f(a=1)</function_calls>)"},
      {"xml_call",
       "<tool_call><function=f><parameter=a>\n[1]\n</parameter></function></tool_call>"},
      {"spec", "layers=2,heads=2,channels=64,context=64"},
      {"flags", "-e gpt3:c768 -bs 2 -t 8 -d 32 -l 1e-3 -k wsd"},
      {"kernels", "gelu=cpu:64 head=unfused"}};
  for (const auto& [name, bytes] : files) {
    make_folder((folder / name).parent_path());
    write_file(folder / name, bytes);
  }
}

/// Reads it as an answer in each format of calls. It is taken if it has a call.
void read_reply(const Path& file) {
  static constexpr ReasoningMarks kMarks{"<think>", "</think>", "", ""};
  std::size_t count = 0;
  for (const serve::CallFormat& calls : serve::all_call_formats()) {
    const bool has_channels = &calls == &serve::all_call_formats().back();
    const serve::ReplyFormat format{&kMarks, false, &calls, {{"f", {}}}, false, has_channels};
    for (const serve::ToolCall& call :
         serve::ReplySplitter(format).push(text_of(file), true).calls) {
      if (!ParsedJson::parse(call.arguments).is_object()) fail("the arguments are no object");
      ++count;
    }
  }
  if (count == 0) reject("{} has no call", file.string());
}

}  // namespace

bool Parser::accepts(const Path& folder, std::string_view bytes) const {
  std::ofstream(folder / file, std::ios::binary) << bytes;
  try {
    read(folder / file);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

const std::vector<Parser>& all_parsers() {
  const auto report = [](const Path& file) {
    std::ignore = report::page({file.parent_path()});
    std::ignore = report::page({file.parent_path()}, {report::XAxis::kTime, true, true, 0.9});
  };
  static const std::vector<Parser> parsers{
      {"bpe", "bytes", encode_and_decode},
      {"text", "text.txt", read_data},
      {"utf16", "utf16.txt", read_data},
      {"gzip", "text.gz", read_data},
      {"zstd", "text.zst", read_data},
      {"json_lines", "lines", read_data},
      {"json_array", "array", read_records},
      {"json_spread", "spread.json", read_records},
      {"csv", "table.csv", read_records},
      {"bzip2", "text.bz2", read_data},
      {"zip", "table.zip", read_data},
      {"glob", "glob", expand_glob},
      {"chat_template", "template.jinja", use_chat_template},
      {"shard", "shard.bin", read_data},
      {"marked_shard", "marked.bin", read_data},
      {"wide_shard", "wide.bin", read_data},
      {"bare_shard", "bare.bin", read_data},
      {"llmc_tokenizer", "tokenizer.bin", use_tokenizer},
      {"tokenizer_json", "tokenizer.json", use_tokenizer},
      {"merges", "old/merges.txt", [](const Path& file) { use_tokenizer(file.parent_path()); }},
      {"hellaswag_json", "questions.jsonl", read_questions},
      {"hellaswag_bin", "questions.bin", read_questions},
      {"config", "checkpoint/config.json", read_whole_checkpoint},
      {"safetensors", "checkpoint/model.safetensors", read_whole_checkpoint},
      {"optimizer", "checkpoint/optimizer.safetensors", read_whole_checkpoint},
      {"training_state", "checkpoint/training_state.json", read_whole_checkpoint},
      {"checksums", "checkpoint/checksums.txt",
       [](const Path& file) { std::ignore = damage_in(file.parent_path(), Need::kTrainingState); }},
      {"adapter_config", "adapter/adapter_config.json", read_adapter},
      {"adapter_weights", "adapter/adapter_model.safetensors", read_adapter},
      {"adapter_base", "adapter/adapter_base.json", read_adapter},
      {"index", "index.json", [](const Path& file) { std::ignore = files_in_index(file); }},
      {"llmc_model", "model_00000001.bin",
       [](const Path& file) { std::ignore = HostWeights(open_llmc_model(MappedFile(file))); }},
      {"llmc_state", "state_00000001_00000.bin", resume_llmc},
      {"activations", "activations.bin",
       [](const Path& file) {
         std::ignore = lab::verify_activations(on_cpu(), fresh_weights(kTiny, 0), file);
       }},
      {"debug_state", "debug_state.bin",
       [](const Path& file) {
         std::ignore = lab::verify_debug_state(on_cpu(), fresh_weights(kTiny, 0), file);
       }},
      {"run_json", "run/run.json", report},
      {"metrics", "run/metrics.jsonl", report},
      {"samples", "run/samples.jsonl", report},
      {"best_model", "run/best_00000001/best.json",
       [](const Path& file) { std::ignore = find_best_model(file.parent_path().parent_path()); }},
      {"config_file", "config.toml",
       [](const Path& file) { validate(with_config_file({}, file)); }},
      {"rank_messages", "rank_messages.bin", receive_rank_messages},
      {"api_request", "request.json",
       [](const Path& file) {
         static const serve::ServedModels models{
             {.name = "tiny",
              .tokenizer = Tokenizer::bytes(),
              .grammars = {
                  {serve::Route::kCompletions, {Tokenizer::bytes(), {256}, [](const std::string&) {
                                                  reject("XGrammar is not fuzzed");
                                                }}}}}};
         std::ignore = serve::parse_request(text_of(file), serve::Route::kCompletions, models);
       }},
      {"reply", "reply", read_reply},
      {"xml_call", "xml_call", read_reply},
      {"model_spec", "spec",
       [](const Path& file) { std::ignore = parse_config(text_of(file), 257); }},
      {"llmc_flags", "flags",
       [](const Path& file) {
         llmc::Options options = llmc::parse_options(words_of(file));
         llmc::resolve_step_size(options, llmc::launch_of(options).ranks);
         std::ignore = llmc::config_of(options.model);
       }},
      {"kernel_flags", "kernels",
       [](const Path& file) {
         std::ignore = parse_kernel_choices(words_of(file), on_cpu().backend->variants());
       }},
  };
  return parsers;
}

void write_samples(const Path& folder) {
  write_text_samples(folder);
  Tokenizer::read(folder / "old").save(folder);
  const Snapshot snapshot{
      .table = ParameterTable(kTiny),
      .steps = 1,
      .has_rounded = true,
      .read = [](Snapshot::Part,
                 const Parameter& parameter) { return fresh_weights(kTiny, 0).read(parameter); },
      .windows = std::vector<float>(2 * kOutlierWindow)};
  write_checkpoint({snapshot, "{}"}, Tokenizer(kTiny.vocab), folder / "checkpoint");
  write_file(folder / "template.jinja", kSampleTemplate);
  Config adapted = kTiny;
  adapted.lora = {.rank = 2, .alpha = 4, .trains_embeddings = true};
  write_peft_adapter(fresh_weights(adapted, 0), {"base", to_string(kTiny)}, folder / "adapter");
  llmc::write_checkpoint(
      snapshot, {llmc::Bookmark{llmc::SampleLoader(small_shards(), 2, true).place()}.packed()}, {},
      folder);
  lab::write_activations(on_cpu(), fresh_weights(kTiny, 0), 1, 2, 0, folder / "activations.bin");
  write_run_settings(
      {{{"--lr", {"1"}}, {"--data", {"\xff"}}}, {{"device", "CPU"}}, DataRules(), {1, 2, 0.5}},
      folder / "run");
}

}  // namespace kiln::test
