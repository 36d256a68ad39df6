#include "distributed/network.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <asio/connect.hpp>
#include <asio/ip/host_name.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>

#include "core/check.h"

namespace kiln::distributed {
namespace {

/// The last two bytes are the protocol's version.
constexpr std::array<char, 6> kMagic{'k', 'i', 'l', 'n', 0, 3};

struct Header {
  std::array<char, 6> magic = kMagic;
  Message::Kind kind{};
  uint8_t status = 0;
  uint32_t bytes = 0;
};

/// A step's messages are short, and must not wait for more to fill a packet. A reward's program
/// must not inherit the socket, or it would hide this rank's death from the others.
void prepare(Socket& socket) {
  std::error_code already_closed;
  std::ignore = socket.set_option(asio::ip::tcp::no_delay(true), already_closed);
  fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
}

}  // namespace

Task<> send(Socket& socket, Message message) {
  const Header header{kMagic, message.kind, message.status,
                      static_cast<uint32_t>(message.body.size())};
  message.body.insert(0, bytes_of_value(header));
  co_await asio::async_write(socket, asio::buffer(message.body));
}

Task<Message> receive(Socket& socket, uint32_t most_bytes) {
  Header header;
  co_await asio::async_read(socket, asio::buffer(&header, sizeof header));
  if (header.magic != kMagic || header.bytes > most_bytes)
    throw std::system_error(std::make_error_code(std::errc::bad_message));
  Message message(header.kind, std::string(header.bytes, '\0'), header.status);
  co_await asio::async_read(socket, asio::buffer(message.body));
  co_return message;
}

Listener listen_as(asio::io_context& io, const std::string& host, int port) {
  // On Linux, "::" takes both families. A machine may lack IPv6 altogether.
  std::vector<std::string> addresses{"::", "0.0.0.0"};
  if (is_loopback(host)) addresses = {host == "localhost" ? kLoopback : host};
  std::string reason;
  for (const std::string& address : addresses) {
    try {
      return {io, {asio::ip::make_address(address), static_cast<uint16_t>(port)}};
    } catch (const std::system_error& error) {
      reason = error.code().message();
    }
  }
  reject("rank 0 cannot listen on port {}: {}; set KILN_PORT to another", port, reason);
}

Task<Socket> accept_from(Listener& listener) {
  Socket socket(listener.get_executor());
  co_await listener.async_accept(socket);
  prepare(socket);
  co_return socket;
}

Task<> connect_to(Socket& socket, std::string host, int port) {
  const auto places =
      asio::ip::tcp::resolver(socket.get_executor()).resolve(host, std::to_string(port));
  co_await asio::async_connect(socket, places);
  prepare(socket);
}

bool is_loopback(const std::string& host) {
  std::error_code is_a_name;
  return host == "localhost" || asio::ip::make_address(host, is_a_name).is_loopback();
}

std::string own_address(const Socket& socket) {
  const asio::ip::address address = socket.local_endpoint().address();
  return address.is_v6() && address.to_v6().is_v4_mapped()
             ? asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).to_string()
             : address.to_string();
}

std::vector<std::string> machine_addresses() {
  std::vector<std::string> addresses{asio::ip::host_name()};
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return addresses;
  for (const ifaddrs* at = first; at != nullptr; at = at->ifa_next) {
    if (at->ifa_addr == nullptr || at->ifa_addr->sa_family != AF_INET ||
        (at->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
      continue;
    const in_addr address = reinterpret_cast<const sockaddr_in*>(at->ifa_addr)->sin_addr;
    addresses.push_back(asio::ip::address_v4(ntohl(address.s_addr)).to_string());
  }
  freeifaddrs(first);
  return addresses;
}

}  // namespace kiln::distributed
