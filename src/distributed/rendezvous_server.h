#pragma once

#include "distributed/connection.h"
#include "distributed/launch.h"

namespace kiln::distributed {

/// The first message that a rank sends to rank 0.
struct Hello {
  uint64_t key = 0;
  int32_t rank = 0;
  int32_t ranks = 0;

  [[nodiscard]] Message message() const {
    return {Message::Kind::kHello, 0, std::string(bytes_of(std::span(this, 1)))};
  }
};

/// Runs rank 0's side of the rendezvous, and returns connections to ranks 1, 2 and so on. A client
/// that is not a rank with this key is dropped. Before it throws, it sends the error to the ranks
/// that have joined.
[[nodiscard]] std::vector<Connection> receive_ranks(const Launch& launch,
                                                    const Descriptor& listener, uint64_t key);

}  // namespace kiln::distributed
