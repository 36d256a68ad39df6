#include "formats/hub_environment.h"

#include <wordexp.h>

#include <fstream>
#include <sstream>

#include "core/check.h"
#include "core/parse.h"
#include "system/environment.h"

namespace kiln {
namespace {

std::optional<std::string> first_of(const char* name, const char* older_name) {
  return environment(environment(name) ? name : older_name);
}

bool is_true(const std::optional<std::string>& text) {
  const std::string value = lower_case(text.value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

/// Expands a leading ~ and each $NAME, which reach kiln as they are from a Dockerfile or a .env
/// file. All after the ~ is quoted, so that spaces and stars stay.
Path expanded(const std::string& path) {
  if (!path.starts_with('~') && path.find('$') == std::string::npos) return path;
  const std::size_t home = path.starts_with('~') ? std::min(path.find('/'), path.size()) : 0;
  const std::string quoted = home == path.size()
                                 ? path
                                 : fmt::format("{}\"{}\"", path.substr(0, home > 0 ? home + 1 : 0),
                                               path.substr(home > 0 ? home + 1 : 0));
  wordexp_t words{};
  const int status = wordexp(quoted.c_str(), &words, WRDE_NOCMD | WRDE_UNDEF);
  const Path result = status == 0 && words.we_wordc == 1 ? words.we_wordv[0] : "";
  if (status == 0) wordfree(&words);
  if (result.empty() || result.string().starts_with('~'))
    reject("cannot expand {}, which a variable of Hugging Face's names", path);
  return result;
}

Path hub_home() {
  return expanded(environment("HF_HOME").value_or(user_cache_folder() / "huggingface"));
}

bool withholds_token() { return is_true(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN")); }

}  // namespace

bool hub_is_offline() { return is_true(first_of("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")); }

std::string hub_endpoint() {
  std::string url = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  while (url.ends_with('/')) url.pop_back();
  return url;
}

Path hub_cache_folder() {
  const std::optional<std::string> folder = first_of("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
  return folder ? expanded(*folder) : hub_home() / "hub";
}

std::string hub_token() {
  std::string token;
  if (withholds_token()) return token;
  // Reading a word drops the white space that is often pasted with a token.
  std::istringstream(first_of("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN").value_or("")) >> token;
  const std::optional<std::string> file = environment("HF_TOKEN_PATH");
  if (token.empty()) std::ifstream(file ? expanded(*file) : hub_home() / "token") >> token;
  return token;
}

std::string hub_token_advice(int64_t status) {
  if (withholds_token()) return "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that your token is sent";
  if (hub_token().empty()) return "set HF_TOKEN to a token of your account";
  return status == 401 ? "renew your token, which has expired or is wrong: run `hf auth login`, or "
                         "set HF_TOKEN"
                       : "check that HF_TOKEN, or the saved token, has access";
}

}  // namespace kiln
