// Reads files of records as examples.

#include <omp.h>

#include "data/example_forms.h"
#include "data/file_kind.h"
#include "data/records.h"
#include "data/shard.h"
#include "system/log.h"
#include "system/status_line.h"
#include "tokenizer/jinja/parse_json.h"

namespace kiln {
namespace {

/// A table's struct has all the fields that any row has, and the others are null. So those go, but
/// the columns stay.
jinja::Value from_table(const ParsedJson& row) {
  jinja::Value record = jinja::Value::dict({}, {});
  for (auto cell = row.begin(); cell != row.end(); ++cell) {
    const std::string json = cell->dump(-1, ' ', false, ParsedJson::error_handler_t::replace);
    if (cell->is_array() && (json.find(R"("arguments":{)") != std::string::npos ||
                             json.find(R"("parameters":{)") != std::string::npos)) {
      notice_once(
          "tools and their calls are rendered with the fields of a table's structs in alphabetical "
          "order; as JSON in a string, they keep their own");
    }
    record.assign(jinja::Value(cell.key()), jinja::parse_json(json, true));
  }
  return record;
}

/// Calls `body` with the record as a dict. Each error names the record's place.
template <class Body>
void use_record(const RawRecord& record, const std::string& source, const Body& body) {
  const auto with_place = [&](const auto& work) {
    try {
      work();
    } catch (const InputError& error) {
      reject("{}: {}", record.place(source), error.what());
    }
  };
  // JSON is parsed here, to keep the order of its keys. The batch handles all else, and any fault.
  jinja::Value value;
  if (record.fault.empty()) with_place([&] { value = jinja::parse_json(record.json); });
  if (!value.is(jinja::Kind::kDict)) {
    RecordBatch{source, {record}}.for_each([&](const ParsedJson& row, const std::string&) {
      with_place([&] { value = from_table(row); });
    });
  }
  with_place([&] { body(value); });
}

/// Calls `body` with each record until it returns true. Bad ones are left for the real reading.
template <class Body>
void search_records(const RecordBatch& batch, const Body& body) {
  bool is_done = false;
  for (auto record = batch.records.begin(); !is_done && record != batch.records.end(); ++record) {
    try {
      use_record(*record, batch.source, [&](const jinja::Value& value) { is_done = body(value); });
    } catch (const InputError&) {
      continue;
    }
  }
}

/// Nothing if the file is empty, or if its first records do not tell.
std::optional<bool> file_holds_examples(const Path& path, const TextOptions& reading,
                                        const ExampleForms& forms, Notices& notices) try {
  const std::optional<FileStatus> status = path == kStdin ? std::nullopt : status_of(path);
  if (!status || !status->is_regular || status->size == 0) return std::nullopt;
  const bool is_named_text = reading.format == TextFormat::kAuto &&
                             format_by_name(path, reading.rules) == TextFormat::kPlain;
  if (is_named_text || is_shard(path)) return false;
  const DataFile file = open_data_file(path, reading, forms.fields(), notices);
  if (!file.records) return false;
  std::optional<bool> answer;
  search_records(file.records->next().value_or(RecordBatch()), [&](const jinja::Value& record) {
    if (forms.is_text(record) && forms.has_form(record)) {
      notices.add("files with both text and examples were read as text",
                  input_name(path) +
                      " is read as text, since it has a \"text\" field; for its "
                      "examples, give --messages-field or --prompt-field");
    }
    if (forms.is_text(record) || forms.has_form(record)) answer = !forms.is_text(record);
    return answer.has_value();
  });
  return answer;
} catch (const InputError&) {
  return std::nullopt;  // The real reading reports it.
}

/// Encodes conversations by the template or, for a base model, as plain pairs. Each thread needs
/// its own copy.
class ExampleEncoder {
 public:
  ExampleEncoder(const Tokenizer& base, const TextOptions& reading, const ExampleOptions& options,
                 bool has_plain_pairs)
      : tokenizer_(base),
        train_on_(options.train_on),
        origin_(reading.special_tokens ? 0 : 1),
        plain_(base) {
    if (has_plain_pairs && base.chat_templates().empty() && options.chat_template.empty()) {
      tokenizer_ = base.for_trained_model();
      return;
    }
    if (reading.special_tokens)
      reject("--special-tokens does not apply to chats, in which only the template writes them");
    std::optional<Path> file;
    if (!options.chat_template.empty()) file = options.chat_template;
    tokenizer_ = for_chat(base, file);
    template_.emplace(tokenizer_, file, options.chat_date);
  }

  [[nodiscard]] const Tokenizer& tokenizer() const { return tokenizer_; }

  Example encode(const Conversation& conversation) {
    if (template_) return template_->example(conversation.messages, conversation.tools, train_on_);
    if (!conversation.is_plain_pair) {
      reject(
          "it is a chat, and the first record is a plain prompt and completion, which a model "
          "with no chat template takes as they are; --chat-template FILE makes chats of both");
    }
    const bool scores_all = train_on_ == TrainOn::kAll;
    if (!conversation.messages[1].scored && !scores_all) return {};
    jinja::Text text(conversation.messages[0].content.value_or(""), origin_);
    const TextSpan scored{scores_all ? 0 : text.size(), SIZE_MAX};
    text.append(conversation.messages[1].content.value_or(""), origin_);
    Example example = plain_.encode(text.bytes, plain_.split(text), {&scored, 1});
    example.ids.insert(example.ids.begin(), tokenizer_.document_start());
    example.scored.insert(example.scored.begin(), 0);
    example.ids.push_back(tokenizer_.end_of_text());
    example.scored.push_back(1);
    return example;
  }

 private:
  Tokenizer tokenizer_;
  TrainOn train_on_;
  jinja::Origin origin_;
  ChatEncoder plain_;
  std::optional<ChatTemplate> template_;
};

class ExampleReader {
 public:
  ExampleReader(const Tokenizer& tokenizer, const TextOptions& reading,
                const ExampleOptions& options, int64_t seq)
      : reading_(reading), options_(options), forms_(options), seq_(seq), all_{tokenizer} {}

  void read(const Path& path) {
    const DataFile file = open_data_file(path, reading_, forms_.fields(), notices_);
    if (!file.records && file.input->peek().empty()) return;
    if (!file.records) {
      reject("{} is plain text, or a table with none of the columns {}; expected examples",
             input_name(path), quoted_names(forms_.fields()));
    }
    while (std::optional<RecordBatch> batch = next_batch(*file.records)) {
      jobs_.push_back({std::move(*batch)});
      if (std::ssize(jobs_) >= 8 * omp_get_max_threads()) run_jobs();
    }
  }

  Examples finish() {
    run_jobs();
    notices_.print_totals();
    return std::move(all_);
  }

 private:
  struct Job {
    RecordBatch batch;
    Examples examples{};
    std::string first_skipped{};
    std::exception_ptr error{};
  };

  /// A fault in the waiting records goes first, since it may be the cause of a later one.
  std::optional<RecordBatch> next_batch(RecordReader& records) try {
    return records.next();
  } catch (const InputError&) {
    run_jobs();
    throw;
  }

  /// The first good record decides whether a base model needs a template.
  void make_encoders() {
    bool has_plain_pairs = true;
    search_records(jobs_[0].batch, [&](const jinja::Value& record) {
      has_plain_pairs = forms_.read(record).is_plain_pair;
      return true;
    });
    const ExampleEncoder encoder(all_.tokenizer, reading_, options_, has_plain_pairs);
    encoders_ = std::vector(omp_get_max_threads(), encoder);
    all_.tokenizer = encoder.tokenizer();
  }

  void run(Job& job, ExampleEncoder& encoder) const {
    for (const RawRecord& record : job.batch.records) {
      try {
        use_record(record, job.batch.source, [&](const jinja::Value& value) {
          const Example example = encoder.encode(forms_.read(value));
          job.examples.add(example.ids, example.scored, seq_);
        });
      } catch (const InputError& error) {
        if (!reading_.skip_bad_records)
          reject("{} (--skip-bad-records leaves out such records)", error.what());
        if (job.examples.skipped++ == 0) job.first_skipped = error.what();
      }
    }
  }

  void run_jobs() {
    if (jobs_.empty()) return;
    if (encoders_.empty()) make_encoders();
#pragma omp parallel for schedule(dynamic)
    for (Job& job : jobs_) {
      try {
        run(job, encoders_[omp_get_thread_num()]);
      } catch (...) {
        job.error = std::current_exception();
      }
    }
    for (const Job& job : std::exchange(jobs_, {})) {
      if (job.error) std::rethrow_exception(job.error);
      if (job.examples.skipped > 0) {
        notices_.add("bad records were skipped", "skipped a bad record: " + job.first_skipped,
                     job.examples.skipped);
      }
      all_.append(job.examples);
    }
    status_.update(fmt::format("tokenizing: {} examples, {} tokens", all_.size(), all_.ids.size()));
  }

  const TextOptions& reading_;
  const ExampleOptions& options_;
  ExampleForms forms_;
  int64_t seq_;
  Examples all_;
  std::vector<Job> jobs_;
  std::vector<ExampleEncoder> encoders_;
  Notices notices_;
  StatusLine status_;
};

}  // namespace

bool holds_examples(const std::vector<Path>& files, const TextOptions& reading,
                    const ExampleOptions& options) {
  if (options.names_fields()) return true;
  if (!reading.fields.empty() || reading.has_old_rules()) return false;
  const ExampleForms forms(options);
  Notices notices;
  const Path* text = nullptr;
  const Path* examples = nullptr;
  for (const Path& path : files) {
    if (const std::optional<bool> answer = file_holds_examples(path, reading, forms, notices))
      (*answer ? examples : text) = &path;
    if (text != nullptr && examples != nullptr) {
      reject("{} holds examples and {} holds text; the data must be all of one kind",
             input_name(*examples), input_name(*text));
    }
  }
  return examples != nullptr;
}

Examples read_examples(const std::vector<Path>& files, const Tokenizer& tokenizer,
                       const TextOptions& reading, const ExampleOptions& options, int64_t seq) {
  if (!reading.fields.empty() || reading.raw)
    reject("{} applies to text, and not to examples", reading.raw ? "--raw" : "--text-field");
  ExampleReader reader(tokenizer, reading, options, seq);
  for (const Path& path : files) reader.read(path);
  return reader.finish();
}

}  // namespace kiln
