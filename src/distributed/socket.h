#pragma once

// TCP sockets that never block.

#include <poll.h>

#include <chrono>
#include <string>
#include <vector>

#include "system/file.h"

namespace kiln::distributed {

using Clock = std::chrono::steady_clock;

inline constexpr const char* kLoopback = "127.0.0.1";

[[nodiscard]] Clock::time_point in_seconds(double seconds);
/// Returns when a socket is ready, the deadline has passed or a signal has arrived.
void wait_for(std::span<pollfd> sockets, Clock::time_point deadline);

/// Listens so that others can reach this machine as `host`: on loopback alone if `host` is
/// localhost or a loopback address, and otherwise on every interface. Port 0 takes a free one.
[[nodiscard]] Descriptor listen_as(const std::string& host, int port);
[[nodiscard]] int port_of(const Descriptor& listener);
/// Returns an empty descriptor if no connection is waiting.
[[nodiscard]] Descriptor accept_from(const Descriptor& listener);
/// On failure it throws an Error that has only the reason, for the caller to add the address.
[[nodiscard]] Descriptor connect_to(const std::string& host, int port, Clock::time_point deadline);

[[nodiscard]] std::string machine_name();
/// Returns this machine's IPv4 addresses, other than loopback.
[[nodiscard]] std::vector<std::string> machine_addresses();

}  // namespace kiln::distributed
