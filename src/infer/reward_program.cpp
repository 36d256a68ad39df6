#include "infer/reward_program.h"
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <array>
#include <cmath>
#include <csignal>
#include <cstring>
#include "core/parse.h"
#include "system/environment.h"
#include "system/json.h"

namespace kiln {
namespace {

time_t patience_seconds() {
  const auto given = parse_exactly<time_t>(environment("KILN_REWARD_SECONDS").value_or("120"));
  if (!given || *given < 1) reject("KILN_REWARD_SECONDS must be a whole number above 0");
  return *given;
}

}  // namespace

RewardProgram::RewardProgram(std::string path) : path_(std::move(path)) {
  // Unlike a pipe, a socket has timeouts, and raises no SIGPIPE.
  const timeval patience{patience_seconds(), 0};
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail("cannot make a socket: {}", std::strerror(errno));
  socket_ = ends[0];
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(socket_, SOL_SOCKET, option, &patience, sizeof patience);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO})
    posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  // In a group of its own it does not get the terminal's Ctrl-C, so the step can end and be saved.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const std::array<char*, 2> words{path_.data(), nullptr};
  const int error =
      posix_spawn(&process_, path_.c_str(), &actions, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error == 0) return;
  close(socket_);
  reject(
      "cannot run the reward program {}: {}. It must be the path of an executable file, with no "
      "arguments",
      path_, std::strerror(error));
}

RewardProgram::~RewardProgram() {
  close(socket_);
  // A program that ends with its input gets a moment to write its own files.
  for (int i = 0; i < 200; ++i) {
    if (waitpid(process_, nullptr, WNOHANG) != 0) return;
    usleep(10'000);
  }
  kill(-process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

void RewardProgram::reject_silence() const {
  if (errno != EAGAIN) reject("the reward program {} has ended", path_);
  reject(
      "the reward program {} has not answered for {} s; it must flush each line, and "
      "KILN_REWARD_SECONDS gives it longer",
      path_, patience_seconds());
}

std::optional<double> RewardProgram::ask(const std::string& line) {
  constexpr std::size_t kLongestReply = 256;
  if (char early = 0; recv(socket_, &early, 1, MSG_DONTWAIT) > 0)
    reject(
        "the reward program {} wrote more than one line for an answer; other output belongs on "
        "stderr",
        path_);
  const std::string whole = line + "\n";
  for (std::size_t sent = 0; sent < whole.size();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(send(socket_, &whole[sent], whole.size() - sent, MSG_NOSIGNAL));
    if (count < 0) reject_silence();
    sent += count;
  }
  std::string reply;
  for (char next = 0; next != '\n' && reply.size() < kLongestReply; reply += next) {
    errno = 0;
    if (TEMP_FAILURE_RETRY(recv(socket_, &next, 1, 0)) <= 0) reject_silence();
  }
  const ParsedJson json = ParsedJson::parse(reply, nullptr, false);
  if (json.is_null()) return std::nullopt;
  if (!json.is_number() || std::abs(json.get<double>()) > 1e30)
    reject("the reward program {} wrote {}, expected a finite number or null", path_,
           to_line(reply));
  return json.get<double>();
}

}  // namespace kiln
