#include "distributed/connection.h"

#include <sys/socket.h>

#include <cerrno>

#include "core/parse.h"

namespace kiln::distributed {
namespace {

/// The last two bytes are the protocol's version.
constexpr std::array<char, 6> kMagic{'k', 'i', 'l', 'n', 0, 2};

struct Header {
  std::array<char, 6> magic = kMagic;
  Message::Kind kind{};
  uint8_t status = 0;
  uint32_t bytes = 0;
};

bool may_try_again() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

std::string packed(const std::vector<std::string>& texts) {
  std::string all;
  for (const std::string& text : texts) all.append(std::to_string(text.size()) + "\n").append(text);
  return all;
}

std::vector<std::string> unpacked(std::string_view all) {
  std::vector<std::string> texts;
  while (!all.empty()) {
    const std::size_t size = parse_exactly<std::size_t>(take_line(all)).value_or(0);
    all.remove_prefix(texts.emplace_back(all.substr(0, size)).size());
  }
  return texts;
}

void Connection::send(const Message& message) {
  if (is_closed()) return;
  const Header header{kMagic, message.kind, message.status,
                      static_cast<uint32_t>(message.body.size())};
  out_.append(bytes_of_value(header)).append(message.body);
  flush();
}

void Connection::flush() {
  while (sent_ < out_.size()) {
    const ssize_t count = ::send(socket_.get(), &out_[sent_], out_.size() - sent_, MSG_NOSIGNAL);
    if (count < 0 && may_try_again()) return;
    // A later read finds the socket closed, once it has taken what the peer sent last.
    if (count < 0) break;
    sent_ += count;
  }
  out_.clear();
  sent_ = 0;
}

bool Connection::transfer() {
  if (is_closed()) return false;
  flush();
  std::array<char, 1 << 16> block;  // It is not zeroed, since most reads take few bytes.
  const ssize_t count = recv(socket_.get(), block.data(), block.size(), 0);
  if (count > 0) {
    in_.append(block.data(), count);
  } else if (count == 0 || !may_try_again()) {
    socket_ = Descriptor(-1);
  }
  return count > 0;
}

std::optional<Message> Connection::take(uint32_t most_bytes) {
  Header header;
  if (in_.size() < sizeof header) return std::nullopt;
  std::memcpy(static_cast<void*>(&header), in_.data(), sizeof header);
  if (header.magic != kMagic || header.bytes > most_bytes) {
    socket_ = Descriptor(-1);
    return std::nullopt;
  }
  if (in_.size() < sizeof header + header.bytes) return std::nullopt;
  Message message{header.kind, header.status, in_.substr(sizeof header, header.bytes)};
  in_.erase(0, sizeof header + header.bytes);
  return message;
}

std::optional<Message> Connection::await(Clock::time_point deadline) {
  while (true) {
    if (std::optional<Message> message = take()) return message;
    if (is_closed() || Clock::now() >= deadline) return std::nullopt;
    pollfd wanted = events();
    wait_for({&wanted, 1}, deadline);
    transfer();
  }
}

pollfd Connection::events() const {
  return {socket_.get(), static_cast<int16_t>(has_unsent() ? POLLIN | POLLOUT : POLLIN), 0};
}

}  // namespace kiln::distributed
