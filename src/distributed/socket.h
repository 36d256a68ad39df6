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
/// Returns when a socket is ready, the time has come or a signal has arrived.
void wait_for(std::span<pollfd> sockets, Clock::time_point deadline);

/// Where others can reach this machine as `host`: on loopback only if that is what `host` spells,
/// and else on every interface. Port 0 takes a free one.
[[nodiscard]] Descriptor listen_as(const std::string& host, int port);
[[nodiscard]] int port_of(const Descriptor& listener);
/// False if nobody is waiting.
[[nodiscard]] Descriptor accept_from(const Descriptor& listener);
/// Throws an Error with the reason alone.
[[nodiscard]] Descriptor connect_to(const std::string& host, int port, Clock::time_point deadline);

[[nodiscard]] std::string machine_name();
/// The IPv4 addresses of this machine, but for loopback.
[[nodiscard]] std::vector<std::string> machine_addresses();

}  // namespace kiln::distributed
