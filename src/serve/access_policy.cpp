#include "serve/access_policy.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <memory>

#include "core/check.h"
#include "core/parse.h"
#include "serve/http_error.h"

namespace kiln::serve {
namespace {

/// Whether all of a host's addresses are loopback. `flags` are those of getaddrinfo.
bool resolves_to_loopback(const std::string& host, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return false;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  for (const addrinfo* at = first; at != nullptr; at = at->ai_next) {
    const auto* v4 = reinterpret_cast<const sockaddr_in*>(at->ai_addr);
    const auto* v6 = reinterpret_cast<const sockaddr_in6*>(at->ai_addr);
    const bool is_loopback = at->ai_family == AF_INET
                                 ? ntohl(v4->sin_addr.s_addr) >> 24U == IN_LOOPBACKNET
                                 : IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr);
    if (!is_loopback) return false;
  }
  return true;
}

/// The name in "Name:80", or the address in "[::1]:80". The port does not count, since a tunnel or
/// a container changes it.
std::string host_name_in(const std::string& authority) {
  if (authority.starts_with('[')) return lower_case(authority.substr(1, authority.find(']') - 1));
  return lower_case(authority.substr(0, authority.find(':')));
}

/// Whether a host name is one that no stranger's name server answers for. It is never looked up,
/// because in DNS rebinding the stranger's name does resolve to loopback.
bool is_local_name(const std::string& name) {
  return name == "localhost" || name.ends_with(".localhost") || name == "host.docker.internal" ||
         resolves_to_loopback(name, AI_NUMERICHOST);
}

/// An origin as browsers spell it: in lower case, with no closing slash and no default port.
std::string normalized_origin(const std::string& given) {
  std::string origin = lower_case(given);
  if (origin == "*" || origin == "null") return origin;
  if (origin.ends_with('/')) origin.pop_back();
  const std::size_t scheme = origin.find("://");
  if (scheme == std::string::npos ||
      origin.find_first_of("/*, ", scheme + 3) != std::string::npos) {
    reject("--allow-origin {}: expected a scheme and a host, as in http://localhost:3000, or *",
           given);
  }
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443")))
    origin.erase(origin.rfind(':'));
  return origin;
}

bool is_listed(const std::vector<std::string>& allowed, const std::string& name) {
  return std::ranges::any_of(allowed,
                             [&](const std::string& each) { return each == name || each == "*"; });
}

}  // namespace

AccessPolicy::AccessPolicy(const std::string& listen_host, const AccessSettings& settings)
    : api_key_(settings.api_key),
      checks_host_(resolves_to_loopback(listen_host, 0)),
      hosts_{lower_case(listen_host)} {
  if (!checks_host_ && api_key_.empty() && !settings.no_api_key) {
    reject(
        "--host {} is not loopback, so other machines could use the model; give --api-key or set "
        "KILN_API_KEY, or give --no-api-key to let anyone in",
        listen_host);
  }
  if (std::ranges::any_of(api_key_, [](unsigned char c) { return c < ' ' || c == 0x7f; }) ||
      api_key_.ends_with(' '))
    reject("the API key has a control code or ends in a space, so no request could carry it");
  admits_strangers_ = api_key_.empty() && (!checks_host_ || !settings.hosts.empty() ||
                                           std::ranges::count(settings.origins, "*") > 0);
  for (const std::string& origin : settings.origins) origins_.push_back(normalized_origin(origin));
  for (const std::string& host : settings.hosts) {
    if (host != "*" && (host.empty() || host.find_first_of("/*, ") != std::string::npos))
      reject("--allow-host {}: expected a name such as llm.example.com, or *", host);
    hosts_.push_back(host_name_in(host));
    checks_host_ = true;
  }
}

void AccessPolicy::check_caller(const std::string& host, const std::string& origin) const {
  const std::string name = host_name_in(host);
  const bool is_local = is_local_name(name);
  if (checks_host_ && !host.empty() && !is_local && !is_listed(hosts_, name)) {
    throw HttpError(
        Status::kForbidden,
        fmt::format("the server does not answer as {}; --allow-host would let it", name));
  }
  // A page that has pointed its own domain here looks like ours, but it has no key, and its name is
  // not listed.
  const bool trusts_host = is_local || checks_host_ || !api_key_.empty();
  const bool is_own_origin =
      trusts_host && (origin == "http://" + host || origin == "https://" + host);
  if (!origin.empty() && !is_own_origin && !is_listed(origins_, lower_case(origin))) {
    throw HttpError(
        Status::kForbidden,
        fmt::format("pages of {} may not call the server; --allow-origin would let them", origin));
  }
}

}  // namespace kiln::serve
