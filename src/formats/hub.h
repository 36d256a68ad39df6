#pragma once

#include <optional>
#include <string>

#include "formats/hub_environment.h"
#include "system/http.h"
#include "system/json.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// A model or a data set on the Hugging Face hub, through the cache that Hugging Face's own clients
/// use. What the cache has is used without asking the hub.
class HubRepo {
 public:
  /// OWNER/NAME, and OpenAI's short names such as gpt2-medium. Either may end in @REVISION:
  /// a branch, a tag or a commit. Nothing for any other text.
  [[nodiscard]] static std::optional<HubRepo> named(const std::string& spec);

  /// OWNER/NAME of a data set, which may end in @REVISION. Its files may lie in folders.
  [[nodiscard]] static std::optional<HubRepo> dataset_named(const std::string& spec);

  [[nodiscard]] const std::string& id() const { return id_; }
  /// Whether anything of it has been downloaded.
  [[nodiscard]] bool is_cached() const { return std::filesystem::exists(folder_ / "snapshots"); }
  /// A data set's `files`, and the `configs` of its card. Later files come from the same commit.
  [[nodiscard]] ParsedJson contents() const;

  /// The file's place in the cache. Nothing if the hub says, or has said, that the model has no
  /// such file. A download that fails is an error, and so is a file of which nothing is known
  /// offline.
  [[nodiscard]] std::optional<Path> find(const std::string& name) const;
  /// As `find`, but offline it takes a file that is not cached to be absent.
  [[nodiscard]] std::optional<Path> probe(const std::string& name) const;
  [[nodiscard]] Path get(const std::string& name) const;
  /// The first of these alternatives that is cached, or else the first that the model has.
  [[nodiscard]] std::optional<Path> find_any(const std::vector<std::string>& names) const;
  /// Fetches the tokenizer, with the configs and chat templates that belong with it, and returns
  /// their folder. Nothing if the model has no tokenizer.
  [[nodiscard]] std::optional<Path> find_tokenizer() const;
  /// OWNER/NAME@COMMIT, which names the cached files for good.
  [[nodiscard]] std::string pinned_name() const;

 private:
  /// What the hub says of a file before it sends it.
  struct Listing {
    std::string commit, etag;
    int64_t bytes;
  };

  HubRepo(std::string id, std::string revision, bool is_dataset = false);

  /// A reply of the hub's API, and the query that asks for its next page if it has one.
  struct Page {
    HttpResponse response;
    ParsedJson json{};
    std::string next{};
  };
  [[nodiscard]] Page ask_api(const std::string& route) const;
  void note_commit(const std::string& commit) const;

  [[nodiscard]] std::optional<std::string> cached_commit() const;
  [[nodiscard]] std::optional<Path> cached(const std::string& name) const;
  [[nodiscard]] HttpRequest request_for(const std::string& name, const std::string& revision) const;
  [[nodiscard]] bool is_known_absent(const std::string& name) const;
  using Attempt = std::function<HttpResponse(const HttpRequest&)>;
  /// Whenever an attempt raises `received`, the count of retries starts again.
  [[nodiscard]] HttpResponse with_retries(const std::string& name, const HttpRequest& request,
                                          const Attempt& attempt, const int64_t& received) const;
  /// As `with_retries`, and once more with no token if the hub does not accept the user's.
  [[nodiscard]] HttpResponse send(const std::string& name, HttpRequest request,
                                  const Attempt& attempt, const int64_t& received = 0) const;
  /// Rejects a response that says that the model is missing or closed to the user.
  void check_access(const HttpResponse& response) const;
  [[nodiscard]] std::optional<Listing> look_up(const std::string& name) const;
  void download(const std::string& name, const Listing& listing, const Path& blob) const;
  /// Puts the files of additional_chat_templates in the cache.
  void find_more_chat_templates() const;

  std::string id_, revision_;
  bool is_dataset_;
  Path folder_;
};

}  // namespace kiln
