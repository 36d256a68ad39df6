#pragma once

#include "serve/access_policy.h"
#include "serve/openai.h"
#include "serve/scheduler.h"

namespace kiln::serve {

struct ServerSettings {
  std::string host = "127.0.0.1";
  int64_t port = 8000;  ///< 0 takes a free one.
  bool no_request_log = false;
};

/// Answers OpenAI's routes over HTTP, on threads of its own, for as long as it lives.
class Server {
 public:
  /// Rejects an address that it cannot listen on. All but the settings must outlive it.
  Server(const ServerSettings& settings, const AccessPolicy& access, const ServedModels& models,
         Scheduler& scheduler);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  [[nodiscard]] std::string url() const;

 private:
  class Routes;

  std::unique_ptr<Routes> routes_;
};

}  // namespace kiln::serve
