#pragma once

#include "distributed/connection.h"
#include "distributed/launch.h"

namespace kiln::distributed {

/// What a rank says first.
struct Hello {
  uint64_t key = 0;
  int32_t rank = 0;
  int32_t ranks = 0;

  [[nodiscard]] Message message() const {
    return {Message::Kind::kHello, 0, std::string(bytes_of(std::span(this, 1)))};
  }
};

/// Rank 0's side of a meeting: returns links to ranks 1, 2 and so on. Callers that are no rank with
/// this key are dropped. If it throws, it first tells those that have come.
[[nodiscard]] std::vector<Connection> receive_ranks(const Launch& launch,
                                                    const Descriptor& listener, uint64_t key);

}  // namespace kiln::distributed
