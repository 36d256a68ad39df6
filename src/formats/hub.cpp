#include "formats/hub.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>
#include <utility>

#include "core/check.h"
#include "core/parse.h"
#include "system/log.h"
#include "system/status_line.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBranch = "main";
constexpr std::size_t kLongestList = 1 << 20;

std::string first_word_in(const Path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

/// Such text is safe as one part of a path or of a URL, even if a server chose it.
bool is_plain_name(std::string_view text) {
  return !text.empty() && text.size() <= 200 && text[0] != '.' &&
         std::all_of(text.begin(), text.end(), [](unsigned char c) {
           return isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
         });
}

/// A branch may have slashes in its name, as refs/pr/1 has.
bool is_revision(const std::string& text) {
  return !text.empty() && std::ranges::all_of(Path(text), [](const Path& part) {
    return is_plain_name(part.native());
  });
}

bool is_commit(const std::string& revision) {
  return revision.size() == 40 &&
         revision.find_first_not_of("0123456789abcdef") == std::string::npos;
}

/// The seconds that a response asks for, in Retry-After or else as the hub's `RateLimit: ...;t=55`.
int64_t wait_asked_by(const HttpResponse& response) {
  const std::string limit = response.header("ratelimit");
  const std::size_t reset = limit.find(";t=");
  if (response.retry_after > 0 || response.status != 429 || reset == std::string::npos)
    return response.retry_after;
  return parse_exactly<int64_t>(limit.substr(reset + 3)).value_or(0);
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

HubRepo::HubRepo(std::string id, std::string revision, Effort effort)
    : id_(std::move(id)), revision_(std::move(revision)), effort_(effort) {
  std::string name = "models--" + id_;
  name.replace(name.find('/'), 1, "--");
  folder_ = hub_cache_folder() / name;
}

std::optional<HubRepo> HubRepo::named(const std::string& spec, Effort effort) {
  const std::string id = spec.substr(0, spec.find('@'));
  const std::string revision = id == spec ? kBranch : spec.substr(id.size() + 1);
  if (!is_revision(revision)) return std::nullopt;
  for (const char* name : {"gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"}) {
    if (id == name) return HubRepo("openai-community/" + id, revision, effort);
  }
  const std::size_t slash = id.find('/');
  if (slash == std::string::npos || !is_plain_name(id.substr(0, slash)) ||
      !is_plain_name(id.substr(slash + 1)))
    return std::nullopt;
  // These are mistyped paths, and no business of a server's.
  if (fs::is_directory(id.substr(0, slash)) || id.ends_with(".bin") || id.ends_with(".json"))
    return std::nullopt;
  return HubRepo(id, revision, effort);
}

std::optional<std::string> HubRepo::cached_commit() const {
  if (is_commit(revision_)) return revision_;
  const std::string commit = first_word_in(folder_ / "refs" / revision_);
  return is_plain_name(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<Path> HubRepo::cached(const std::string& name) const {
  const std::optional<std::string> commit = cached_commit();
  if (!commit) return std::nullopt;
  const Path path = folder_ / "snapshots" / *commit / name;
  return fs::exists(path) ? std::optional(path) : std::nullopt;
}

HttpRequest HubRepo::request_for(const std::string& name, const std::string& revision) const {
  std::string quoted;
  for (const char c : revision) quoted += c == '/' ? "%2F" : std::string(1, c);
  return {fmt::format("{}/{}/resolve/{}/{}", hub_endpoint(), id_, quoted, name), hub_token(),
          effort_ == Effort::kPatient ? 10 : 2};
}

HttpResponse HubRepo::with_retries(const std::string& name,
                                   const std::function<HttpResponse()>& attempt,
                                   const int64_t& received) const {
  constexpr int kMostRetries = 4;
  constexpr int64_t kLongestWait = 600;
  for (int retry = 0;; ++retry) {
    const int64_t before = received;
    HttpResponse response = attempt();
    if (!response.is_retryable()) return response;
    if (received > before) retry = 0;
    const int64_t asked = std::max<int64_t>(wait_asked_by(response), 0);
    const std::string when = asked > 0 ? fmt::format(" in {} s", asked) : "";
    if (effort_ != Effort::kPatient || retry == kMostRetries || asked > kLongestWait) {
      fail("cannot download {} of {} from {}: {}{}", name, id_, hub_endpoint(), response.describe(),
           asked > 0 ? "; it says to come back" + when : "");
    }
    log_line(
        fmt::format("kiln: {} of {}: {}; trying again{}", name, id_, response.describe(), when));
    std::this_thread::sleep_for(
        std::chrono::milliseconds(std::max<int64_t>(1000 * asked, 200 << retry)));
  }
}

void HubRepo::check_access(const HttpResponse& response) const {
  const std::string code = response.header("x-error-code");
  if (code == "GatedRepo") {
    reject("{0} is gated: accept its terms at {1}/{0}, wait until you are granted access, and {2}",
           id_, hub_endpoint(), hub_token_advice());
  }
  if (code == "RevisionNotFound") reject("{} has no branch, tag or commit {}", id_, revision_);
  if (response.status >= 400 && (response.status != 404 || code == "RepoNotFound")) {
    reject(
        "{} is no file or folder here, and {} answers {} for it: check the name, or if it is "
        "private, {}",
        id_, hub_endpoint(), response.describe(), hub_token_advice());
  }
}

std::optional<HubRepo::Listing> HubRepo::look_up(const std::string& name) const {
  // Once one file is cached, all come from its commit, so that they belong together.
  const std::string revision = cached_commit().value_or(revision_);
  HttpRequest request = request_for(name, revision);
  HttpResponse response = with_retries(name, [&] { return http_head(request); });
  const std::string commit = response.header("x-repo-commit");
  // A large file's redirect gives its size. Others lead to a new name, or to a mirror's copy.
  for (int hops = 0;
       hops < 5 && !response.redirect.empty() && response.header("x-linked-size").empty(); ++hops) {
    if (!response.redirect.starts_with(hub_endpoint() + "/")) request.token.clear();
    request.url = response.redirect;
    response = with_retries(name, [&] { return http_head(request); });
  }
  check_access(response);
  if (response.status == 404) return std::nullopt;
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
    fail("cannot download {} of {}: {} does not give its size and commit", name, id_,
         hub_endpoint());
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
  const HttpResponse response = with_retries(
      name,
      [&] {
        HttpResponse attempt = http_get(request_for(name, listing.commit), received, write);
        if (attempt.ok() && received < listing.bytes)
          attempt.error = fmt::format("{} of its {} bytes came", received, listing.bytes);
        return attempt;
      },
      received);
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
  const Path absent = folder_ / ".no_exist" / commit.value_or(revision_) / name;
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
  if (is_commit(revision_)) return link;
  const Path ref = folder_ / "refs" / revision_;
  make_folder(ref.parent_path());
  write_file(ref, listing->commit);
  return link;
}

Path HubRepo::get(const std::string& name) const {
  if (const std::optional<Path> path = find(name)) return *path;
  if (hub_is_offline())
    reject("{} is no file or folder here, {} has no {} for it, and HF_HUB_OFFLINE is set", id_,
           folder_.parent_path().string(), name);
  reject("{} is no file or folder here, and {} has no {} for it", id_, hub_endpoint(), name);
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
  request.url = fmt::format("{}/api/models/{}/tree/{}/{}", hub_endpoint(), id_, *commit,
                            kMoreChatTemplatesName);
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
  const HubRepo asked(id_, revision_, was_cached ? Effort::kOneTry : effort_);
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
