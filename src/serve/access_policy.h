#pragma once

#include <string>
#include <vector>

namespace kiln::serve {

struct AccessSettings {
  std::string api_key{};
  bool no_api_key = false;             ///< Lets a server beyond loopback go without a key.
  std::vector<std::string> origins{};  ///< The web pages that may call the server; "*" is any.
  std::vector<std::string> hosts{};    ///< The server's other names, as a proxy passes them on.
};

/// Says who may call the server. Loopback keeps out other machines, but not the web pages that the
/// user has open. A browser names the page in `Origin`, and a page that has pointed its own domain
/// at 127.0.0.1 (DNS rebinding) shows in `Host`.
class AccessPolicy {
 public:
  /// Rejects malformed settings, and a `listen_host` beyond loopback that has no key unasked.
  AccessPolicy(const std::string& listen_host, const AccessSettings& settings);

  /// Takes a request's Host and Origin headers, which are empty if it has none. Throws an HttpError
  /// that names the flag which would let the request in.
  void check_caller(const std::string& host, const std::string& origin) const;
  /// Empty if requests need none.
  [[nodiscard]] const std::string& api_key() const { return api_key_; }
  /// Whether callers who know no key may come from other machines, through a proxy, or from any web
  /// page.
  [[nodiscard]] bool admits_strangers() const { return admits_strangers_; }

 private:
  std::string api_key_;
  bool checks_host_;
  bool admits_strangers_ = false;
  std::vector<std::string> origins_, hosts_;
};

}  // namespace kiln::serve
