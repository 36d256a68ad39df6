#include "distributed/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "core/check.h"

namespace kiln::distributed {

Nonce random_nonce() {
  Nonce nonce{};
  if (RAND_bytes(nonce.data(), sizeof nonce) != 1) fail("the system has no random numbers");
  return nonce;
}

Proof JobSecret::prove(Message::Kind kind, const Nonce& challenge, Hello hello) const {
  hello.proof = {};
  std::string text(bytes_of_value(kind));
  text.append(bytes_of_value(challenge)).append(bytes_of_value(hello));
  Proof proof{};
  if (HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
           reinterpret_cast<const uint8_t*>(text.data()), text.size(), proof.data(),
           nullptr) == nullptr)
    fail("OpenSSL cannot compute an HMAC with SHA-256");
  return proof;
}

bool JobSecret::accepts(const Proof& proof, Message::Kind kind, const Nonce& challenge,
                        const Hello& hello) const {
  return CRYPTO_memcmp(proof.data(), prove(kind, challenge, hello).data(), proof.size()) == 0;
}

std::optional<Hello> hello_in(const Message& message, uint64_t key) {
  const std::optional<Hello> hello = message.as<Hello>(Message::Kind::kHello);
  const bool fits = hello && hello->key == key && hello->rank >= 1 && hello->rank < hello->ranks;
  return fits ? hello : std::nullopt;
}

}  // namespace kiln::distributed
