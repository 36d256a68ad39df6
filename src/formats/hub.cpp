#include "formats/hub.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>
#include <utility>

#include "core/check.h"
#include "core/format_bytes.h"
#include "core/parse.h"
#include "system/json.h"
#include "system/log.h"
#include "system/status_line.h"
#include "tokenizer/hf_folder.h"
#include "tokenizer/hf_tokenizer.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr const char* kBranch = "main";
constexpr std::size_t kLongestList = 8 << 20;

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

/// Such a name stays within the folder that it is joined to.
bool is_inner_path(const std::string& name) {
  const Path path(name);
  return path.is_relative() && path.has_filename() && name.find('\0') == std::string::npos &&
         std::ranges::none_of(path, [](const Path& part) { return part == ".." || part == "."; });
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

HubRepo::HubRepo(std::string id, std::string revision, bool is_dataset)
    : id_(std::move(id)), revision_(std::move(revision)), is_dataset_(is_dataset) {
  std::string name = (is_dataset ? "datasets--" : "models--") + id_;
  name.replace(name.find('/'), 1, "--");
  folder_ = hub_cache_folder() / name;
}

std::optional<HubRepo> HubRepo::named(const std::string& spec) {
  const std::string id = spec.substr(0, spec.find('@'));
  const std::string revision = id == spec ? kBranch : spec.substr(id.size() + 1);
  if (!is_revision(revision)) return std::nullopt;
  for (const char* name : {"gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"}) {
    if (id == name) return HubRepo("openai-community/" + id, revision);
  }
  const std::size_t slash = id.find('/');
  if (slash == std::string::npos || !is_plain_name(id.substr(0, slash)) ||
      !is_plain_name(id.substr(slash + 1)))
    return std::nullopt;
  // These are mistyped paths, and no business of a server's.
  if (fs::is_directory(id.substr(0, slash)) || id.ends_with(".bin") || id.ends_with(".json"))
    return std::nullopt;
  return HubRepo(id, revision);
}

std::optional<HubRepo> HubRepo::dataset_named(const std::string& spec) {
  const std::string id = spec.substr(0, spec.find('@'));
  const std::string revision = id == spec ? kBranch : spec.substr(id.size() + 1);
  const std::size_t slash = id.find('/');
  if (slash == std::string::npos || !is_plain_name(id.substr(0, slash)) ||
      !is_plain_name(id.substr(slash + 1)) || !is_plain_name(revision))
    return std::nullopt;
  return HubRepo(id, revision, true);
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
  std::string url = fmt::format("{}/{}{}/resolve/{}", hub_endpoint(),
                                is_dataset_ ? "datasets/" : "", id_, url_encoded(revision));
  for (const Path& part : Path(name)) url += "/" + url_encoded(part.native());
  return {url, hub_token()};
}

bool HubRepo::is_known_absent(const std::string& name) const {
  const std::optional<std::string> commit = cached_commit();
  if (!commit) return false;
  // Hugging Face's clients note each file that a commit lacks, and `hf download` lists all it has.
  if (fs::exists(folder_ / ".no_exist" / *commit / name)) return true;
  const ParsedJson tree =
      ParsedJson::parse(std::ifstream(folder_ / "trees" / (*commit + ".json")), nullptr, false);
  return tree.contains("files") && tree.value("format_version", ParsedJson()) == 1 &&
         tree["files"].is_object() && !tree["files"].contains(name);
}

HttpResponse HubRepo::with_retries(const std::string& name, const HttpRequest& request,
                                   const Attempt& attempt, const int64_t& received) const {
  constexpr int kMostRetries = 4;
  constexpr int64_t kLongestWait = 600;
  for (int retry = 0;; ++retry) {
    const int64_t before = received;
    HttpResponse response = attempt(request);
    if (!response.is_retryable()) return response;
    if (received > before) retry = 0;
    const int64_t asked = std::max<int64_t>(wait_asked_by(response), 0);
    const std::string when = asked > 0 ? fmt::format(" in {} s", asked) : "";
    if (retry == kMostRetries || asked > kLongestWait) {
      fail("cannot download {} of {} from {}: {}{}", name, id_, hub_endpoint(), response.describe(),
           asked > 0 ? "; it says to come back" + when : "");
    }
    log_line(
        fmt::format("kiln: {} of {}: {}; trying again{}", name, id_, response.describe(), when));
    std::this_thread::sleep_for(
        std::chrono::milliseconds(std::max<int64_t>(1000 * asked, 200 << retry)));
  }
}

HttpResponse HubRepo::send(const std::string& name, HttpRequest request, const Attempt& attempt,
                           const int64_t& received) const {
  constexpr int64_t kUnauthorized = 401;
  HttpResponse response = with_retries(name, request, attempt, received);
  if (response.status != kUnauthorized || request.token.empty()) return response;
  // The tokens that `hf auth login` saves expire, and the hub then refuses even a public model.
  request.token.clear();
  HttpResponse anonymous = with_retries(name, request, attempt, received);
  if (anonymous.status >= 400 && anonymous.status != 404) return response;
  notice_once(fmt::format("{} is public, so kiln asks for it with no token. For other models, {}",
                          id_, hub_token_advice(kUnauthorized)));
  return anonymous;
}

void HubRepo::check_access(const HttpResponse& response) const {
  const std::string code = response.header("x-error-code");
  if (code == "GatedRepo") {
    reject("{0} is gated: accept its terms at {1}/{0}, wait until you are granted access, and {2}",
           is_dataset_ ? "datasets/" + id_ : id_, hub_endpoint(),
           hub_token_advice(response.status));
  }
  if (code == "RevisionNotFound") reject("{} has no branch, tag or commit {}", id_, revision_);
  if (response.status >= 400 && (response.status != 404 || code == "RepoNotFound")) {
    reject(
        "{} is no file or folder here, and {} answers {} for it: check the name, or if it is "
        "private, {}",
        id_, hub_endpoint(), response.describe(), hub_token_advice(response.status));
  }
}

std::optional<HubRepo::Listing> HubRepo::look_up(const std::string& name) const {
  // Once one file is cached, all come from its commit, so that they belong together.
  const std::string revision = cached_commit().value_or(revision_);
  HttpRequest request = request_for(name, revision);
  HttpResponse response = send(name, request, http_head);
  const std::string commit = response.header("x-repo-commit");
  // A large file's redirect gives its size. Others lead to a new name, or to a mirror's copy.
  for (int hops = 0;
       hops < 5 && !response.redirect.empty() && response.header("x-linked-size").empty(); ++hops) {
    if (!response.redirect.starts_with(hub_endpoint() + "/")) request.token.clear();
    request.url = response.redirect;
    response = send(name, request, http_head);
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
    listing.etag = fmt::format("{}-{:08x}", listing.commit, crc32_of(name));
  if (!is_plain_name(listing.commit) || listing.bytes < 0) {
    fail("cannot download {} of {}: {} does not give its size and commit", name, id_,
         hub_endpoint());
  }
  return listing;
}

void HubRepo::download(const std::string& name, const Listing& listing, const Path& blob) const {
  make_folder(blob.parent_path());
  FileWriter writer(blob, IfTaken::kReplace);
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
  const HttpResponse response = send(
      name, request_for(name, listing.commit),
      [&](const HttpRequest& request) {
        HttpResponse attempt = http_get(request, received, write);
        if (attempt.ok() && received < listing.bytes)
          attempt.error = fmt::format("{} of its {} bytes came", received, listing.bytes);
        return attempt;
      },
      received);
  if (!response.ok()) fail("cannot download {} of {}: {}", name, id_, response.describe());
  writer.commit();
}

std::optional<Path> HubRepo::probe(const std::string& name) const {
  const std::string templates = std::string(kMoreChatTemplatesName) + "/";
  const bool is_nested = name.starts_with(templates);
  if (is_dataset_ ? !is_inner_path(name)
                  : !is_plain_name(name.substr(is_nested ? templates.size() : 0)))
    reject("{}: '{}' is not a plain file name", id_, name);
  if (std::optional<Path> path = cached(name); path || hub_is_offline()) return path;
  if (is_known_absent(name)) return std::nullopt;
  const std::optional<Listing> listing = look_up(name);
  if (!listing) {
    if (const auto commit = cached_commit()) note_absence(folder_ / ".no_exist" / *commit / name);
    return std::nullopt;
  }
  const Path blob = folder_ / "blobs" / listing->etag;
  std::error_code error;
  if (std::cmp_not_equal(fs::file_size(blob, error), listing->bytes))
    download(name, *listing, blob);

  Path link = folder_ / "snapshots" / listing->commit / name;
  make_folder(link.parent_path());
  if (fs::is_symlink(link) && !fs::exists(link)) fs::remove(link);  // Its blob was deleted.
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  if (!fs::exists(link)) fs::rename(blob, link);  // The file system has no links.
  note_commit(listing->commit);
  return link;
}

void HubRepo::note_commit(const std::string& commit) const {
  if (is_commit(revision_)) return;
  const Path ref = folder_ / "refs" / revision_;
  make_folder(ref.parent_path());
  write_file(ref, commit);
}

HubRepo::Page HubRepo::ask_api(const std::string& route) const {
  const std::string url = fmt::format("{}/api/{}/{}/{}", hub_endpoint(),
                                      is_dataset_ ? "datasets" : "models", id_, route);
  std::string text;
  const HttpResponse response =
      send("the list of files", {url, hub_token()}, [&](const HttpRequest& sent) {
        text.clear();
        return http_get(sent, 0, [&](std::string_view bytes) {
          if (text.append(bytes).size() > kLongestList) fail("{} sends too long a list", url);
        });
      });
  if (!response.ok()) return {response};
  // Only the link's query is taken, so that the token goes to no other host.
  const std::string links = response.header("link");
  const std::string link = links.substr(0, links.find(R"(>; rel="next")"));
  const std::size_t query = link.size() < links.size() ? link.rfind('?') : std::string::npos;
  return {response, parse_json_object(R"({"page":)" + text + "}", url)["page"],
          query == std::string::npos ? "" : link.substr(query)};
}

ParsedJson HubRepo::contents() const try {
  constexpr int kMostPages = 1000;
  const auto stored_for = [&](const std::string& commit) {
    return folder_ / ".kiln" / (commit + ".json");
  };
  if (const std::optional<std::string> commit = cached_commit();
      commit && status_of(stored_for(*commit))) {
    const MappedFile file(stored_for(*commit));
    return parse_json_object(file.text(), file.name());
  }
  if (hub_is_offline())
    reject("HF_HUB_OFFLINE is set, and kiln has not read the data set {} before", id_);
  const auto ask = [&](const std::string& route) {
    Page page = ask_api(route);
    check_access(page.response);
    if (!page.response.ok())
      reject("{} answers {} for the data set {}", hub_endpoint(), page.response.describe(), id_);
    return page;
  };
  const ParsedJson about =
      ask("revision/" + cached_commit().value_or(revision_) + "?expand=sha&expand=cardData").json;
  const auto commit = about.at("sha").get<std::string>();
  if (!is_commit(commit)) fail("{} gives no commit for the data set {}", hub_endpoint(), id_);
  const ParsedJson::json_pointer configs("/cardData/configs");
  ParsedJson all{{"configs", about.contains(configs) ? about[configs] : ParsedJson::array()},
                 {"files", ParsedJson::array()}};
  std::string query = "?recursive=true";
  for (int pages = 0; !query.empty(); ++pages) {
    if (pages == kMostPages)
      reject("the list of {}'s files has over {} pages, which is the limit", id_, kMostPages);
    const Page page = ask(fmt::format("tree/{}{}", commit, query));
    for (const ParsedJson& entry : page.json) {
      if (entry.at("type") == "file") all["files"].push_back(entry.at("path").get<std::string>());
    }
    query = page.next;
  }
  make_folder(stored_for(commit).parent_path());
  write_file(stored_for(commit), all.dump());
  note_commit(commit);
  return all;
} catch (const ParsedJson::exception& error) {
  reject_json(fmt::format("what {} says of {}", hub_endpoint(), id_), error);
}

std::optional<Path> HubRepo::find(const std::string& name) const {
  std::optional<Path> path = probe(name);
  if (path || !hub_is_offline() || is_known_absent(name)) return path;
  const Path snapshot = folder_ / "snapshots" / cached_commit().value_or(revision_);
  if (!fs::exists(snapshot)) {
    reject("{} is no file or folder here, it is not in {}, and HF_HUB_OFFLINE is set", id_,
           folder_.parent_path().string());
  }
  reject(
      "HF_HUB_OFFLINE is set, and the cache has no {} for {}, nor a note that it has none. Run "
      "this once online or, if all its files are cached, give the folder {} instead of its name",
      name, id_, snapshot.string());
}

Path HubRepo::get(const std::string& name) const {
  if (const std::optional<Path> path = find(name)) return *path;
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
  const Page page = ask_api(fmt::format("tree/{}/{}", *commit, kMoreChatTemplatesName));
  const HttpResponse& response = page.response;
  if (response.ok()) {
    for (const ParsedJson& file : page.json) {
      const ParsedJson name = file.contains("path") ? file["path"] : ParsedJson();
      if (name.is_string() && name.get<std::string>().ends_with(".jinja")) std::ignore = get(name);
    }
  } else if (response.status != 404) {
    // A mirror may serve files but no lists. This is the one further template that is ever chosen.
    std::ignore = find(fmt::format("{}/tool_use.jinja", kMoreChatTemplatesName));
    notice_once(fmt::format("{} does not list {} of {}, so kiln asked only for tool_use.jinja",
                            hub_endpoint(), kMoreChatTemplatesName, id_));
    return;
  }
  note_absence(complete);
}

std::optional<Path> HubRepo::find_tokenizer() const {
  // The order is that of Tokenizer::saved_in, whichever of the files happens to be cached.
  for (const char* name : {kTokenizerName, kVocabName, kSentencePieceName}) {
    const std::optional<Path> path = find(name);
    if (!path) continue;
    if (path->filename() == kVocabName) std::ignore = get(kMergesName);
    for (const char* companion : kCompanionNames) std::ignore = find(companion);
    find_more_chat_templates();
    return path->parent_path();
  }
  return std::nullopt;
}

std::string HubRepo::pinned_name() const {
  return fmt::format("{}@{}", id_, cached_commit().value_or(revision_));
}

}  // namespace kiln
