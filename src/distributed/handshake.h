#pragma once

// How a rank and rank 0 show each other that they belong to one job. Rank 0 sends a random
// challenge, the rank a hello, and rank 0 a welcome. The last two carry an HMAC of what came
// before, so the secret itself is never sent and no answer can be used again.

#include "distributed/connection.h"

namespace kiln::distributed {

using Nonce = std::array<uint8_t, 16>;
using Proof = std::array<uint8_t, 32>;

[[nodiscard]] Nonce random_nonce();

/// What a rank answers to rank 0's challenge.
struct Hello {
  uint64_t key = 0;  ///< It tells this run from another that uses the same port, or once did.
  int32_t rank = 0;
  int32_t ranks = 0;
  Nonce nonce{};  ///< The rank's own challenge, for rank 0's welcome.
  Proof proof{};
};

/// The secret that all ranks of a job must have. Only a job on loopback may have an empty one.
class JobSecret {
 public:
  explicit JobSecret(std::string secret = {}) : secret_(std::move(secret)) {}

  /// The proof that goes in a hello (`kHello`), or in the welcome that answers it (`kWelcome`).
  [[nodiscard]] Proof prove(Message::Kind kind, const Nonce& challenge, Hello hello) const;
  [[nodiscard]] bool accepts(const Proof& proof, Message::Kind kind, const Nonce& challenge,
                             const Hello& hello) const;

 private:
  std::string secret_;
};

/// Returns the hello in a message, if it is one and comes from some rank of the run with this key.
[[nodiscard]] std::optional<Hello> hello_in(const Message& message, uint64_t key);

}  // namespace kiln::distributed
