// The only file that sees cpp-httplib.

#include "serve/server.h"

#include <httplib.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <semaphore>
#include <thread>

#include "distributed/socket.h"
#include "serve/answer.h"
#include "system/log.h"

namespace kiln::serve {
namespace {

using httplib::Request;
using httplib::Response;

enum Status : uint16_t {
  kBadRequest = 400,
  kUnauthorized = 401,
  kNotFound = 404,
  kTooLarge = 413,
  kServerError = 500,
  kUnavailable = 503
};

constexpr std::size_t kLongestBody = 8 << 20;
constexpr const char* kJsonType = "application/json; charset=utf-8";

struct HttpError : Error {
  HttpError(Status code, const std::string& message) : Error(message), status(code) {}
  Status status;
};

void send_error(Response& response, int status, const std::string& message) {
  response.status = status;
  if (status == kUnavailable) response.set_header("Retry-After", "1");
  response.set_content(error_body(status, message), kJsonType);
}

/// With a fixed pool, a few clients that send or read slowly would take all of its threads.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  bool enqueue(std::function<void()> serve) override {
    places_->acquire();
    std::thread([places = places_, serve = std::move(serve)] {
      serve();
      places->release();
    }).detach();
    return true;
  }

  void shutdown() override {
    for (int i = 0; i < kMostConnections; ++i) places_->acquire();
  }

 private:
  static constexpr int kMostConnections = 900;  // A process usually may have 1024 open files.
  std::shared_ptr<std::counting_semaphore<>> places_ =
      std::make_shared<std::counting_semaphore<>>(kMostConnections);
};

/// Comparing digests takes the same time whatever the keys' lengths, and wherever they differ.
bool is_same_key(const std::string& given, const std::string& expected) {
  const auto digest = [](const std::string& key) {
    std::array<uint8_t, SHA256_DIGEST_LENGTH> bytes{};
    SHA256(reinterpret_cast<const uint8_t*>(key.data()), key.size(), bytes.data());
    return bytes;
  };
  return CRYPTO_memcmp(digest(given).data(), digest(expected).data(), SHA256_DIGEST_LENGTH) == 0;
}

/// A body that is a little too long is still read to its end, since a client that is cut off while
/// it sends never sees the answer.
std::string read_body(const Request& request, const httplib::ContentReader& reader) {
  constexpr std::size_t kLongestRead = 8 * kLongestBody;
  if (request.is_multipart_form_data()) throw HttpError(kBadRequest, "the body must be JSON");
  std::string body;
  const auto declared = request.get_header_value_u64("Content-Length");
  std::size_t size = declared > kLongestRead ? declared : 0;
  const bool is_whole = size == 0 && reader([&](const char* bytes, std::size_t count) {
                          size += count;
                          if (size <= kLongestBody) body.append(bytes, count);
                          return size <= kLongestRead;
                        });
  if (size > kLongestBody)
    throw HttpError(kTooLarge, "the body is larger than " + format_bytes(kLongestBody));
  if (!is_whole) throw HttpError(kBadRequest, "the body did not arrive whole");
  return body;
}

/// One request, from its place in the queue to the last byte of its answer.
struct Exchange {
  Exchange(ApiRequest parsed, const ServedModel& model)
      : request(std::move(parsed)), answer(request, model) {}

  /// Returns false if the client has left.
  bool send(httplib::DataSink& sink) {
    constexpr std::chrono::milliseconds kCheckForClient(50);
    const auto write = [&](const std::string& bytes) {
      return bytes.empty() ? sink.is_writable() : sink.write(bytes.data(), bytes.size());
    };
    try {
      while (!answer.is_complete()) {
        if (ticket->is_abandoned()) fail("the model has failed, and the server stops");
        std::string bytes;
        std::chrono::milliseconds wait = kCheckForClient;
        for (std::size_t i = 0; i < ticket->completions.size(); ++i) {
          Completion& completion = *ticket->completions[i];
          bytes +=
              answer.add(i, completion.take(completion.has_ended() ? std::chrono::milliseconds()
                                                                   : std::exchange(wait, {})));
        }
        if (!write(bytes)) return false;
      }
      if (!write(answer.finish())) return false;
    } catch (const Error& error) {
      // The status has been sent. A stream can still carry an error, and any other answer breaks
      // off.
      log_line(fmt::format("kiln: warning: a request failed: {}", error.what()));
      if (!request.stream ||
          !write(fmt::format("data: {}\n\n", error_body(kServerError, error.what()))))
        return false;
    }
    sink.done();
    return true;
  }

  ApiRequest request;
  Answer answer;
  std::shared_ptr<Scheduler::Ticket> ticket;
};

}  // namespace

class Server::Routes {
 public:
  Routes(ServerSettings settings, const ServedModel& model, Scheduler& scheduler)
      : settings_(std::move(settings)), model_(model), scheduler_(scheduler) {
    add_routes();
    add_error_handlers();
    bind();
    listener_ = std::thread([this] { http_.listen_after_bind(); });
    while (!http_.is_running()) std::this_thread::yield();  // Until then, it could not be stopped.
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
  void add_routes() {
    http_.Get("/health", [this](const Request&, Response& response) {
      if (scheduler_.is_stopping()) throw HttpError(kUnavailable, "the server is stopping");
      response.set_content(to_line({{"status", "ok"}, {"answers_in_progress", scheduler_.load()}}),
                           kJsonType);
    });
    http_.Get("/v1/models", [this](const Request& request, Response& response) {
      check_key(request);
      response.set_content(models_body(model_), kJsonType);
    });
    for (const Route route : {Route::kCompletions, Route::kChat}) {
      http_.Post(route == Route::kChat ? "/v1/chat/completions" : "/v1/completions",
                 [this, route](const Request& request, Response& response,
                               const httplib::ContentReader& reader) {
                   const std::string body = read_body(request, reader);
                   check_key(request);
                   complete(parse_request(body, route, model_), response);
                 });
    }
    // Otherwise the library would read any other request's body into memory, however large.
    http_.set_pre_routing_handler([](const Request& request, Response& response) {
      using Handled = httplib::Server::HandlerResponse;
      const bool is_ours =
          request.path == "/v1/completions" || request.path == "/v1/chat/completions";
      if (request.method == "GET" || request.method == "HEAD" ||
          (request.method == "POST" && is_ours))
        return Handled::Unhandled;
      response.status = kNotFound;
      return Handled::Handled;
    });
  }

  void add_error_handlers() {
    http_.set_exception_handler(
        [](const Request&, Response& response, const std::exception_ptr& thrown) {
          try {
            std::rethrow_exception(thrown);
          } catch (const HttpError& error) {
            send_error(response, error.status, error.what());
          } catch (const InputError& error) {
            send_error(response, kBadRequest, error.what());
          } catch (const std::exception& error) {
            send_error(response, kServerError, error.what());
          }
        });
    http_.set_error_handler(httplib::Server::Handler([](const Request&, Response& response) {
      if (response.body.empty())
        send_error(response, response.status,
                   response.status == kNotFound ? "there is no such route"
                                                : "the request is not valid HTTP");
    }));
  }

  void bind() {
    constexpr std::chrono::seconds kPatience(10);
    http_.new_task_queue = [] { return new ThreadPerConnection(); };
    // After an error, the rest of a body could otherwise be taken for the next request.
    http_.set_keep_alive_max_count(1);
    http_.set_read_timeout(kPatience).set_write_timeout(kPatience).set_tcp_nodelay(true);
    // The library's own options would let a second server share the port unnoticed.
    const auto listening = std::make_shared<int>(-1);
    http_.set_socket_options([listening](int socket) {
      const int yes = 1;
      setsockopt(*listening = socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    });
    if (!http_.bind_to_port(settings_.host, static_cast<int>(settings_.port)))
      reject("cannot listen on {}; is the port in use, or the host not this machine?", url());
    listen(*listening, SOMAXCONN);  // The library lets only five connections wait.
    const Descriptor copy(dup(*listening));
    settings_.port = distributed::port_of(copy);
    if (settings_.api_key.empty() && !distributed::is_loopback(distributed::own_address(copy)))
      log_line(fmt::format(
          "kiln: warning: anyone who can reach {} can use the model; give --api-key", url()));
  }

  void check_key(const Request& request) const {
    if (!settings_.api_key.empty() &&
        !is_same_key(request.get_header_value("Authorization"), "Bearer " + settings_.api_key))
      throw HttpError(kUnauthorized, "the API key is missing or wrong");
  }

  /// Even an answer that is not streamed goes out in chunks, since only then does the library let
  /// kiln see that the client has left.
  void complete(ApiRequest request, Response& response) {
    const auto exchange = std::make_shared<Exchange>(std::move(request), model_);
    exchange->ticket = scheduler_.submit(model_.tokenizer, exchange->request.choices);
    if (!exchange->ticket)
      throw HttpError(kUnavailable, scheduler_.is_stopping() ? "the server is stopping"
                                                             : "the server's queue is full");
    response.set_chunked_content_provider(
        exchange->request.stream ? "text/event-stream" : kJsonType,
        [exchange](std::size_t, httplib::DataSink& sink) { return exchange->send(sink); });
  }

  ServerSettings settings_;
  const ServedModel& model_;
  Scheduler& scheduler_;
  httplib::Server http_;
  std::thread listener_;
};

Server::Server(const ServerSettings& settings, const ServedModel& model, Scheduler& scheduler)
    : routes_(std::make_unique<Routes>(settings, model, scheduler)) {}

Server::~Server() = default;

std::string Server::url() const { return routes_->url(); }

}  // namespace kiln::serve
