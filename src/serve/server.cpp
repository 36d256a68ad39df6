// The only file that sees cpp-httplib.

#include "serve/server.h"

#define CPPHTTPLIB_LISTEN_BACKLOG SOMAXCONN
#include <httplib.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <semaphore>
#include <thread>

#include "serve/chat_page.h"
#include "serve/exchange.h"
#include "serve/request_body.h"
#include "serve/request_record.h"
#include "system/log.h"

namespace kiln::serve {
namespace {

using httplib::DataSink;
using httplib::Request;
using httplib::Response;
using Handled = httplib::Server::HandlerResponse;

constexpr const char* kJsonType = "application/json; charset=utf-8";
constexpr const char* kChatPath = "/v1/chat/completions";
constexpr const char* kCompletionsPath = "/v1/completions";

/// A connection keeps its thread while it waits for an answer or sends slowly. The library's pool
/// may queue a new connection behind such a one, and ends the process if a thread cannot start.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  /// On false, the library closes the connection.
  bool enqueue(std::function<void()> serve) override {
    places_->acquire();
    try {
      std::thread([places = places_, serve = std::move(serve)] {
        try {
          serve();
        } catch (const std::bad_alloc&) {
          log_line("kiln: a connection was dropped for lack of memory");
        }
        places->release();
      }).detach();
      return true;
    } catch (const std::exception&) {
      places_->release();
      return false;
    }
  }

  void shutdown() override {
    for (int i = 0; i < kMostConnections; ++i) places_->acquire();
  }

 private:
  static constexpr int kMostConnections = 900;  // A process usually may have 1024 open files.
  std::shared_ptr<std::counting_semaphore<>> places_ =
      std::make_shared<std::counting_semaphore<>>(kMostConnections);
};

/// What a client is told of an exception.
HttpError http_error_for(const std::exception_ptr& thrown) try {
  std::rethrow_exception(thrown);
} catch (const HttpError& error) {
  return error;
} catch (const PromptTooLong& error) {
  // LangChain knows this error by its code, and LiteLLM by its first words.
  return {Status::kBadRequest,
          fmt::format("This model's maximum context length is exceeded: {}", error.what()),
          "context_length_exceeded"};
} catch (const InputError& error) {
  return {Status::kBadRequest, error.what()};
} catch (const std::exception& error) {
  log_line(fmt::format("kiln: a request failed: {}", error.what()));
  return {Status::kServerError, error.what()};
}

void send_exception(const Request&, Response& response, const std::exception_ptr& thrown) {
  const HttpError error = http_error_for(thrown);
  response.status = static_cast<int>(error.status);
  if (error.status == Status::kUnavailable) response.set_header("Retry-After", "1");
  response.body = error_body(error);
}

/// Gives every error a body, and then closes the connection, which only a failing content provider
/// can do. After a bad header, the library would read the request's body as a further request, in
/// which a web page could name any Host and no Origin.
void send_error_and_close(const Request&, Response& response) {
  std::string body = std::exchange(response.body, {});
  if (body.empty())
    body = error_body(
        {Status::kBadRequest, "the request is not valid HTTP, or its head is too large"});
  response.headers.erase("Content-Type");
  response.set_header("Content-Length", std::to_string(body.size()));
  response.set_content_provider(kJsonType, [body = std::move(body)](std::size_t, DataSink& sink) {
    sink.write(body.data(), body.size());
    return false;
  });
}

/// Comparing digests takes the same time whatever the keys' lengths, and wherever they differ.
bool is_same_key(const std::string& given, const std::string& expected) {
  const auto digest = [](const std::string& key) {
    std::array<uint8_t, SHA256_DIGEST_LENGTH> bytes{};
    SHA256(reinterpret_cast<const uint8_t*>(key.data()), key.size(), bytes.data());
    return bytes;
  };
  return CRYPTO_memcmp(digest(given).data(), digest(expected).data(), SHA256_DIGEST_LENGTH) == 0;
}

void check_key(const Request& request, const std::string& key) {
  // The library decodes %41 and the like in a header's value, so the key must be decoded too.
  if (!key.empty() && !is_same_key(request.get_header_value("Authorization"),
                                   "Bearer " + httplib::decode_path_component(key)))
    throw HttpError(Status::kUnauthorized, "the API key is missing or wrong", "invalid_api_key");
}

void check_body_headers(const Request& request) {
  if (!request.has_header("Content-Length") && !request.has_header("Transfer-Encoding"))
    throw HttpError(Status::kLengthRequired, "the request has no Content-Length");
  RequestBody::check_size(request.get_header_value_u64("Content-Length"));
  if (request.is_multipart_form_data()) reject("the body must be JSON");
}

/// A browser asks so before it sends JSON or a key to another origin.
void answer_preflight(const Request& request, Response& response) {
  response.status = httplib::NoContent_204;
  response.set_header("Access-Control-Allow-Methods", "GET, POST");
  response.set_header("Access-Control-Allow-Headers",
                      request.get_header_value("Access-Control-Request-Headers"));
  response.set_header("Access-Control-Allow-Private-Network", "true");
  response.set_header("Access-Control-Max-Age", "600");
}

/// Returns false if the client has left.
bool send_events(Exchange& exchange, DataSink& sink) {
  const auto write = [&](const std::string& bytes) {
    return bytes.empty() ? sink.is_writable() : sink.write(bytes.data(), bytes.size());
  };
  try {
    while (!exchange.is_complete()) {
      if (!write(exchange.next_bytes())) return false;
    }
  } catch (const std::exception&) {
    // The status has been sent, so the error becomes the stream's last event.
    write(fmt::format("data: {}\n\n", error_body(http_error_for(std::current_exception()))));
  }
  sink.done();
  return true;
}

void send_streamed(const std::shared_ptr<Exchange>& exchange, const Request& request,
                   Response& response) {
  constexpr const char* kEventsType = "text/event-stream";
  if (request.version == "HTTP/1.0") {
    // HTTP/1.0 has no chunks, so the end of the connection marks the end of the answer.
    response.set_content_provider(kEventsType, [exchange](std::size_t, DataSink& sink) {
      send_events(*exchange, sink);
      return false;
    });
    return;
  }
  response.set_chunked_content_provider(kEventsType, [exchange](std::size_t, DataSink& sink) {
    return send_events(*exchange, sink);
  });
}

void send_whole(const std::shared_ptr<Exchange>& exchange, const Request& request,
                Response& response) {
  std::string body;
  while (!exchange->is_complete()) {
    if (request.is_connection_closed()) reject("the client has left");
    body += exchange->next_bytes();
  }
  // The exchange keeps its place until the answer is out, so that a stopping server waits for it.
  const std::size_t size = body.size();
  response.set_content_provider(
      size, kJsonType,
      [exchange, body = std::move(body)](std::size_t offset, std::size_t length, DataSink& sink) {
        return sink.write(body.data() + offset, length);
      });
}

}  // namespace

class Server::Routes {
 public:
  Routes(ServerSettings settings, const AccessPolicy& access, const ServedModels& models,
         Scheduler& scheduler)
      : settings_(std::move(settings)), access_(access), models_(models), scheduler_(scheduler) {
    add_handlers();
    bind();
    listener_ = std::thread([this] { http_.listen_after_bind(); });
    http_.wait_until_ready();  // Until then, it could not be stopped.
  }
  Routes(const Routes&) = delete;
  Routes& operator=(const Routes&) = delete;
  ~Routes() {
    http_.stop();
    listener_.join();
  }

  [[nodiscard]] std::string url() const {
    const bool is_ipv6 = settings_.host.find(':') != std::string::npos;
    return fmt::format("http://{}:{}",
                       is_ipv6 ? fmt::format("[{}]", settings_.host) : settings_.host,
                       settings_.port);
  }

 private:
  void add_handlers() {
    http_.set_pre_routing_handler([this](const Request& request, Response& response) {
      // For a WebSocket's handshake, the library calls this outside of its exception handler.
      try {
        record_of(request, response);
        return answer_from_head(request, response);
      } catch (const std::exception&) {
        send_exception(request, response, std::current_exception());
        return Handled::Handled;
      }
    });
    for (const char* path : {kCompletionsPath, kChatPath}) {
      http_.Post(path, [this](const Request& request, Response& response,
                              const httplib::ContentReader& reader) {
        const auto exchange = std::make_shared<Exchange>(read_request(request, reader), scheduler_);
        record_of(request, response).exchange = exchange;
        (exchange->is_streamed() ? send_streamed : send_whole)(exchange, request, response);
      });
    }
    http_.set_post_routing_handler([this](const Request& request, Response& response) {
      record_of(request, response).status = response.status;
    });
    http_.set_exception_handler(send_exception);
    http_.set_error_handler(httplib::Server::Handler(send_error_and_close));
  }

  /// The library's own logger runs before a stream does, so the response carries a record to its
  /// end.
  RequestRecord& record_of(const Request& request, Response& response) {
    using Held = std::shared_ptr<RequestRecord>;
    constexpr const char* kName = "record";
    if (!response.user_data.has(kName))
      response.user_data.set(
          kName, std::make_shared<RequestRecord>(request.method + " " + request.path, metrics_,
                                                 !settings_.no_request_log));
    return **response.user_data.get<Held>(kName);
  }

  void bind() {
    constexpr std::chrono::seconds kPatience(10);
    http_.new_task_queue = [] { return new ThreadPerConnection(); };
    http_.set_read_timeout(kPatience).set_write_timeout(kPatience).set_keep_alive_timeout(
        kPatience);
    http_.set_tcp_nodelay(true);
    // The library discards a refused body up to this size, since a client that is cut off while it
    // sends never sees the answer.
    http_.set_payload_max_length(8 * RequestBody::kLongest);
    // The library's own choice, SO_REUSEPORT, would let a second server share the port unnoticed.
    http_.set_socket_options(
        [](int socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
    const bool takes_any = settings_.port == 0;
    const int port =
        takes_any ? http_.bind_to_any_port(settings_.host) : static_cast<int>(settings_.port);
    if (port < 0 || (!takes_any && !http_.bind_to_port(settings_.host, port)))
      reject("cannot listen on {}; is the port in use, or the host not this machine?", url());
    settings_.port = port;
  }

  /// Answers or refuses all that the request line and the headers decide. Only a request for
  /// completions that passes here has its body read.
  Handled answer_from_head(const Request& request, Response& response) const {
    const std::string origin = request.get_header_value("Origin");
    response.set_header("Vary", "Origin");
    access_.check_caller(request.get_header_value("Host"), origin);
    if (!origin.empty()) {
      response.set_header("Access-Control-Allow-Origin", origin);
      response.set_header("Access-Control-Expose-Headers", "Retry-After");
    }
    const std::string& path = request.path;
    const bool is_get = request.method == "GET" || request.method == "HEAD";
    if (request.method == "OPTIONS" && !origin.empty()) {
      answer_preflight(request, response);
      return Handled::Handled;
    }
    if (is_get && path == "/health") {
      if (scheduler_.is_stopping()) throw HttpError(Status::kUnavailable, "the server is stopping");
      response.set_content(to_line({{"status", "ok"}, {"answers_in_progress", scheduler_.load()}}),
                           kJsonType);
      return Handled::Handled;
    }
    if (is_get && path == "/") {
      response.set_header("Content-Security-Policy", kChatPagePolicy);
      response.set_content(std::string(chat_page()), "text/html; charset=utf-8");
      return Handled::Handled;
    }
    check_key(request, access_.api_key());
    if (is_get && path == "/metrics") {
      response.set_content(metrics_.text(scheduler_.load()), Metrics::kContentType);
      return Handled::Handled;
    }
    constexpr std::string_view kModelPrefix = "/v1/models/";
    if (is_get && (path == "/v1/models" || path.starts_with(kModelPrefix))) {
      response.set_content(path.size() > kModelPrefix.size()
                               ? model_body(models_, path.substr(kModelPrefix.size()))
                               : models_body(models_),
                           kJsonType);
      return Handled::Handled;
    }
    if (request.method != "POST" || (path != kChatPath && path != kCompletionsPath))
      throw HttpError(Status::kNotFound, "there is no such route");
    check_body_headers(request);
    scheduler_.check_room();
    return Handled::Unhandled;
  }

  ApiRequest read_request(const Request& request, const httplib::ContentReader& reader) {
    RequestBody body(budget_);
    const auto append = [&](const char* bytes, std::size_t count) {
      body.append({bytes, count});
      return true;
    };
    if (!reader(append)) reject("the body did not arrive whole");
    ApiRequest parsed = body.parsed([&](std::string_view text) {
      return parse_request(text, request.path == kChatPath ? Route::kChat : Route::kCompletions,
                           models_);
    });
    // Strangers must not learn from the cache what others have sent, so each request gets a salt
    // that no other has. One that `parse_request` makes starts with a letter.
    std::string& salt = parsed.settings.cache_salt;
    if (salt.empty() && access_.admits_strangers()) salt = std::to_string(++unsalted_requests_);
    return parsed;
  }

  ServerSettings settings_;
  const AccessPolicy& access_;
  const ServedModels& models_;
  Scheduler& scheduler_;
  RequestBody::Budget budget_;
  Metrics metrics_;
  std::atomic<int64_t> unsalted_requests_ = 0;
  httplib::Server http_;
  std::thread listener_;
};

Server::Server(const ServerSettings& settings, const AccessPolicy& access,
               const ServedModels& models, Scheduler& scheduler)
    : routes_(std::make_unique<Routes>(settings, access, models, scheduler)) {}

Server::~Server() = default;

std::string Server::url() const { return routes_->url(); }

}  // namespace kiln::serve
