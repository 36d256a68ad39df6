#include "formats/hub.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>
#include <utility>

#include "core/check.h"
#include "core/parse.h"
#include "system/environment.h"
#include "system/log.h"
#include "system/status_line.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBranch = "main";
constexpr std::size_t kLongestList = 1 << 20;

Path hub_home() { return environment("HF_HOME").value_or(user_cache_folder() / "huggingface"); }

std::string first_word_in(const Path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

std::string endpoint() {
  std::string url = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  while (url.ends_with('/')) url.pop_back();
  return url;
}

/// Such text is safe as one part of a path or of a URL, even if a server chose it.
bool is_plain_name(std::string_view text) {
  return !text.empty() && text.size() <= 200 && text[0] != '.' &&
         std::all_of(text.begin(), text.end(), [](unsigned char c) {
           return isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
         });
}

std::string either(const std::string& first, const std::string& second) {
  return first.empty() ? second : first;
}

/// The note only saves a request, so a cache that cannot be written is no error.
void note_absence(const Path& note) {
  std::error_code ignored;
  fs::create_directories(note.parent_path(), ignored);
  std::ofstream(note).close();
}

}  // namespace

bool hub_is_offline() {
  const std::string value = lower_case(environment("HF_HUB_OFFLINE").value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

HubRepo::HubRepo(std::string id, Effort effort) : id_(std::move(id)), effort_(effort) {
  std::string name = "models--" + id_;
  name.replace(name.find('/'), 1, "--");
  folder_ = Path(environment("HF_HUB_CACHE").value_or(hub_home() / "hub")) / name;
}

std::optional<HubRepo> HubRepo::named(const std::string& spec, Effort effort) {
  for (const char* name : {"gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"}) {
    if (spec == name) return HubRepo("openai-community/" + spec, effort);
  }
  const std::size_t slash = spec.find('/');
  if (slash == std::string::npos || !is_plain_name(spec.substr(0, slash)) ||
      !is_plain_name(spec.substr(slash + 1)))
    return std::nullopt;
  // These are mistyped paths, and no business of a server's.
  if (fs::is_directory(spec.substr(0, slash)) || spec.ends_with(".bin") || spec.ends_with(".json"))
    return std::nullopt;
  return HubRepo(spec, effort);
}

std::optional<std::string> HubRepo::cached_commit() const {
  const std::string commit = first_word_in(folder_ / "refs" / kBranch);
  return is_plain_name(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<Path> HubRepo::cached(const std::string& name) const {
  const std::optional<std::string> commit = cached_commit();
  if (!commit) return std::nullopt;
  const Path path = folder_ / "snapshots" / *commit / name;
  return fs::exists(path) ? std::optional(path) : std::nullopt;
}

HttpRequest HubRepo::request_for(const std::string& name, const std::string& revision) const {
  return {fmt::format("{}/{}/resolve/{}/{}", endpoint(), id_, revision, name),
          environment("HF_TOKEN").value_or(first_word_in(hub_home() / "token")),
          effort_ == Effort::kPatient ? 10 : 2};
}

HttpResponse HubRepo::with_retries(const std::string& name,
                                   const std::function<HttpResponse()>& attempt) const {
  const int retries = effort_ == Effort::kPatient ? 4 : 0;
  HttpResponse response = attempt();
  for (int retry = 0; retry < retries && response.is_retryable(); ++retry) {
    log_line(fmt::format("kiln: {} of {}: {}; trying again", name, id_, response.describe()));
    std::this_thread::sleep_for(std::chrono::milliseconds(200 << retry));
    response = attempt();
  }
  if (response.is_retryable())
    fail("cannot download {} of {} from {}: {}", name, id_, endpoint(), response.describe());
  return response;
}

std::optional<HubRepo::Listing> HubRepo::look_up(const std::string& name) const {
  // Once one file is cached, all come from its commit, so that they belong together.
  const std::string revision = cached_commit().value_or(kBranch);
  HttpRequest request = request_for(name, revision);
  HttpResponse response = with_retries(name, [&] { return http_head(request); });
  const std::string commit = response.header("x-repo-commit");
  // A large file's redirect gives its size. Others lead to a new name, or to a mirror's copy.
  for (int hops = 0;
       hops < 5 && !response.redirect.empty() && response.header("x-linked-size").empty(); ++hops) {
    if (!response.redirect.starts_with(endpoint() + "/")) request.token.clear();
    request.url = response.redirect;
    response = with_retries(name, [&] { return http_head(request); });
  }
  if (response.status == 404) return std::nullopt;
  if (response.status >= 400) {
    reject(
        "{} is no file or folder here, and {} answers {} for it: check the name, or set HF_TOKEN "
        "if it is private",
        id_, endpoint(), response.describe());
  }
  std::string etag = either(response.header("x-linked-etag"), response.header("etag"));
  std::erase(etag, '"');
  if (etag.starts_with("W/")) etag.erase(0, 2);
  Listing listing{either(commit, either(response.header("x-repo-commit"), revision)), etag,
                  parse_exactly<int64_t>(
                      either(response.header("x-linked-size"), response.header("content-length")))
                      .value_or(-1)};
  if (!is_plain_name(listing.etag))
    listing.etag = listing.commit + "-" + Path(name).filename().string();
  if (!is_plain_name(listing.commit) || listing.bytes < 0) {
    fail("cannot download {} of {}: {} does not give its size and commit", name, id_, endpoint());
  }
  return listing;
}

void HubRepo::download(const std::string& name, const Listing& listing, const Path& blob) const {
  make_folder(blob.parent_path());
  FileWriter writer(blob);
  StatusLine status;
  int64_t received = 0;
  const auto write = [&](std::string_view bytes) {
    received += std::ssize(bytes);
    if (received > listing.bytes)
      fail("cannot download {} of {}: more than its {} bytes came", name, id_, listing.bytes);
    writer.write(bytes);
    status.update(fmt::format("downloading {} of {}: {} of {}", name, id_, format_bytes(received),
                              format_bytes(listing.bytes)));
  };
  const HttpResponse response = with_retries(name, [&] {
    HttpResponse attempt = http_get(request_for(name, listing.commit), received, write);
    if (attempt.ok() && received < listing.bytes)
      attempt.error = fmt::format("{} of its {} bytes came", received, listing.bytes);
    return attempt;
  });
  if (!response.ok()) fail("cannot download {} of {}: {}", name, id_, response.describe());
  writer.commit();
}

std::optional<Path> HubRepo::find(const std::string& name) const {
  const std::string templates = std::string(kMoreChatTemplatesName) + "/";
  const bool is_nested = name.starts_with(templates);
  if (!is_plain_name(name.substr(is_nested ? templates.size() : 0)))
    reject("{}: '{}' is not a plain file name", id_, name);
  if (std::optional<Path> path = cached(name); path || hub_is_offline()) return path;
  // Hugging Face's clients note in the same way that a commit lacks a file.
  const std::optional<std::string> commit = cached_commit();
  const Path absent = folder_ / ".no_exist" / commit.value_or(kBranch) / name;
  if (commit && fs::exists(absent)) return std::nullopt;
  const std::optional<Listing> listing = look_up(name);
  if (!listing) {
    if (commit) note_absence(absent);
    return std::nullopt;
  }
  const Path blob = folder_ / "blobs" / listing->etag;
  std::error_code error;
  if (std::cmp_not_equal(fs::file_size(blob, error), listing->bytes))
    download(name, *listing, blob);

  Path link = folder_ / "snapshots" / listing->commit / name;
  make_folder(link.parent_path());
  fs::create_symlink(Path(is_nested ? "../../../blobs" : "../../blobs") / listing->etag, link,
                     error);
  if (!fs::exists(link)) {  // A file system with no links, or a link whose blob was deleted.
    fs::remove(link);
    fs::rename(blob, link);
  }
  make_folder(folder_ / "refs");
  write_file(folder_ / "refs" / kBranch, listing->commit);
  return link;
}

Path HubRepo::get(const std::string& name) const {
  if (const std::optional<Path> path = find(name)) return *path;
  if (hub_is_offline())
    reject("{} is no file or folder here, {} has no {} for it, and HF_HUB_OFFLINE is set", id_,
           folder_.parent_path().string(), name);
  reject("{} is no file or folder here, and {} has no {} for it", id_, endpoint(), name);
}

std::optional<Path> HubRepo::find_any(const std::vector<std::string>& names) const {
  for (const auto source : {&HubRepo::cached, &HubRepo::find}) {
    for (const std::string& name : names) {
      if (std::optional<Path> path = (this->*source)(name)) return path;
    }
  }
  return std::nullopt;
}

void HubRepo::find_more_chat_templates() const {
  // Transformers writes them only beside the default one.
  const std::optional<std::string> commit = cached_commit();
  if (!commit || !cached(kChatTemplateName) || hub_is_offline()) return;
  const Path complete = folder_ / ".no_exist" / *commit / "further_chat_templates";
  if (fs::exists(complete)) return;
  HttpRequest request = request_for("", *commit);
  request.url =
      fmt::format("{}/api/models/{}/tree/{}/{}", endpoint(), id_, *commit, kMoreChatTemplatesName);
  std::string list;
  const HttpResponse response = with_retries(kMoreChatTemplatesName, [&] {
    list.clear();
    return http_get(request, 0, [&](std::string_view bytes) {
      if (list.append(bytes).size() > kLongestList) fail("{} sends too long a list", request.url);
    });
  });
  if (response.ok()) {
    read_json_object("{\"files\":" + list + "}", request.url, [&](const ParsedJson& json) {
      for (const ParsedJson& file : json.at("files")) {
        if (const auto name = file.at("path").get<std::string>(); name.ends_with(".jinja"))
          std::ignore = get(name);
      }
    });
  } else if (response.status != 404) {  // A mirror may serve files but no lists.
    notice_once(fmt::format("cannot list {} of {}: {}; any that it has are left out",
                            kMoreChatTemplatesName, id_, response.describe()));
    return;
  }
  note_absence(complete);
}

std::optional<Tokenizer> HubRepo::tokenizer() const {
  const bool was_cached = cached(kTokenizerName) || cached(kVocabName);
  const std::optional<Path> path = find_any({kTokenizerName, kVocabName});
  if (!path) return std::nullopt;
  if (path->filename() == kVocabName) std::ignore = get(kMergesName);
  // Another program may have cached the tokenizer alone, and that must serve without the hub.
  const HubRepo asked(id_, was_cached ? Effort::kOneTry : effort_);
  try {
    for (const char* name : kCompanionNames) std::ignore = asked.find(name);
    asked.find_more_chat_templates();
  } catch (const Error& error) {
    if (!was_cached) throw;
    notice_once(fmt::format("{}; the tokenizer's special tokens and chat template may be missing",
                            error.what()));
  }
  return Tokenizer::read(*path);
}

}  // namespace kiln
