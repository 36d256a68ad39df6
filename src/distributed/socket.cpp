#include "distributed/socket.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/check.h"

namespace kiln::distributed {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// A step's messages are short, and must not wait for more to fill a packet.
Descriptor without_delay(Descriptor socket) {
  if (socket) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0) fail("{}", gai_strerror(status));
  return {found, freeaddrinfo};
}

Descriptor try_to_listen(const std::string& address, int port) {
  const Addresses found = resolve(address, port);
  Descriptor listener(socket(found->ai_family, SOCK_STREAM | kFlags, 0));
  if (!listener) return listener;
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (found->ai_family == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const bool listens = bind(listener.get(), found->ai_addr, found->ai_addrlen) == 0 &&
                       listen(listener.get(), SOMAXCONN) == 0;
  return listens ? std::move(listener) : Descriptor(-1);
}

/// Returns 0 once the socket has connected, or else an errno.
int finish_connecting(const Descriptor& socket, Clock::time_point deadline) {
  pollfd writable{socket.get(), POLLOUT, 0};
  while (writable.revents == 0 && Clock::now() < deadline) wait_for({&writable, 1}, deadline);
  int error = ETIMEDOUT;
  socklen_t size = sizeof error;
  if (writable.revents != 0) getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

}  // namespace

Clock::time_point in_seconds(double seconds) {
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

void wait_for(std::span<pollfd> sockets, Clock::time_point deadline) {
  const int64_t left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  poll(sockets.data(), sockets.size(), static_cast<int>(std::clamp<int64_t>(left, 0, INT32_MAX)));
}

bool is_loopback(const std::string& host) {
  in_addr v4{};
  return host == "localhost" || host == "::1" ||
         (host.starts_with("127.") && inet_aton(host.c_str(), &v4) != 0);
}

Descriptor listen_as(const std::string& host, int port) {
  std::vector<std::string> addresses{"::", "0.0.0.0"};
  if (is_loopback(host)) addresses = {host == "localhost" ? kLoopback : host};
  for (const std::string& address : addresses) {
    if (Descriptor listener = try_to_listen(address, port)) return listener;
  }
  reject("rank 0 cannot listen on port {}: {}; set KILN_PORT to another", port, last_error());
}

int port_of(const Descriptor& listener) {
  sockaddr_in6 address{};  // An IPv4 address has its port at the same offset.
  socklen_t size = sizeof address;
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

std::string own_address(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  getsockname(socket.get(), generic, &size);
  if (address.ss_family == AF_UNIX) return kLoopback;
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(generic, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  // A socket that listens for both families gives an IPv4 address this prefix.
  constexpr std::string_view kMapped = "::ffff:";
  const std::string host = text.data();
  return host.starts_with(kMapped) ? host.substr(kMapped.size()) : host;
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor socket(accept4(listener.get(), nullptr, nullptr, kFlags));
  if (!socket && errno == EMFILE)
    fail("each rank needs an open file for each other one; raise ulimit -n");
  return without_delay(std::move(socket));
}

Descriptor connect_to(const std::string& host, int port, Clock::time_point deadline) {
  const Addresses found = resolve(host, port);
  int error = 0;
  for (const addrinfo* at = found.get(); at != nullptr; at = at->ai_next) {
    Descriptor attempt(socket(at->ai_family, SOCK_STREAM | kFlags, 0));
    error = attempt && connect(attempt.get(), at->ai_addr, at->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) error = finish_connecting(attempt, deadline);
    if (error == 0) return without_delay(std::move(attempt));
  }
  fail("{}", std::generic_category().message(error));
}

std::string machine_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> machine_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  std::vector<std::string> addresses;
  for (const ifaddrs* at = first; at != nullptr; at = at->ifa_next) {
    if (at->ifa_addr == nullptr || at->ifa_addr->sa_family != AF_INET ||
        (at->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
      continue;
    std::array<char, INET_ADDRSTRLEN> text{};
    inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(at->ifa_addr)->sin_addr, text.data(),
              text.size());
    addresses.emplace_back(text.data());
  }
  freeifaddrs(first);
  return addresses;
}

}  // namespace kiln::distributed
