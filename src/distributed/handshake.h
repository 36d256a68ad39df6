#pragma once

// How a rank receives all higher ranks. It sends each caller a random challenge, the caller answers
// with a hello, and gets a welcome. The last two carry an HMAC of what came before, so the secret
// itself is never sent and no answer can be used again. Once all have come, each is told to start.

#include <functional>

#include "distributed/network.h"

namespace kiln::distributed {

/// Where a rank listens, and what lets a caller in.
struct Invitation {
  uint64_t key = 0;  ///< It tells this run from another that uses the same port, or once did.
  int port = 0;
  std::vector<std::string> hosts{};
  std::string secret{};  ///< Only on loopback may it be empty.

  /// With a new key and secret, for those who can hand it to the other ranks.
  [[nodiscard]] static Invitation to(const Listener& listener, std::vector<std::string> hosts);
  /// One line, which `read` takes.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] static Invitation read(const std::string& line);
};

/// Adds a socket for each higher rank to `links`, in their order, and closes the listener. Any
/// other caller is dropped. Before it throws, it sends the error to the ranks that have come.
void receive_ranks(const Launch& launch, Listener listener, const Invitation& invitation,
                   Links& links);

/// Adds a socket to the lower rank `host_rank`, once that has received all its callers. It tries
/// until the launch's timeout, and asks for the invitation each time.
void call_rank(const Launch& launch, int host_rank, const std::function<Invitation()>& invitation,
               Links& links);

}  // namespace kiln::distributed
