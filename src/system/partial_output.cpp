#include "system/partial_output.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <set>

#include "core/check.h"
#include "core/parse.h"
#include "system/file.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPartialSuffix = ".kiln-partial";
constexpr int64_t kPidLimit = 1 << 22;  // Linux gives no process a higher id.

// A spin lock guards the set of unfinished outputs, since a signal handler cannot take a mutex.
std::atomic_flag outputs_are_locked;
thread_local int deferrals = 0;

/// The set is never destroyed, since a signal may arrive while the process exits.
std::set<Path>* unfinished_outputs = nullptr;

void sleep_a_millisecond() { poll(nullptr, 0, 1); }

void block_signals(sigset_t* before) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, before);
}

/// Does what fs::remove_all does, with only the calls that a signal handler may make.
void remove_tree(int parent, const char* name) {  // NOLINT(misc-no-recursion)
  if (unlinkat(parent, name, 0) == 0) return;
  const Descriptor folder(openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> buffer{};
  for (int64_t size = 0;
       (size = syscall(SYS_getdents64, folder.get(), buffer.data(), buffer.size())) > 0;) {
    for (int64_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(buffer.data() + at);
      if (const std::string_view child = entry->d_name; child != "." && child != "..")
        remove_tree(folder.get(), entry->d_name);
      at += entry->d_reclen;
    }
  }
  unlinkat(parent, name, AT_REMOVEDIR);
}

bool is_abandoned(const Path& partial) {
  // The name ends in .PID.kiln-partial.
  const std::string number = partial.stem().extension();
  const pid_t writer = parse_exactly<pid_t>(number.substr(number.empty() ? 0 : 1)).value_or(0);
  if (writer <= 0) return false;
  const Descriptor file(open(partial.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (file && flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  // In a container, a restarted job may get its old PID again.
  if (writer == getpid()) {
    const DeferSignals lock;
    return unfinished_outputs == nullptr || !unfinished_outputs->contains(partial);
  }
  // A folder is marked for as long as it is written. A file may be closed and await its commit.
  std::error_code ignored;
  return fs::is_directory(partial, ignored) || (kill(writer, 0) != 0 && errno == ESRCH);
}

}  // namespace

DeferSignals::DeferSignals() {
  block_signals(&before_);
  if (deferrals++ > 0) return;
  while (outputs_are_locked.test_and_set()) sleep_a_millisecond();
}

DeferSignals::~DeferSignals() {
  if (--deferrals == 0) outputs_are_locked.clear();
  pthread_sigmask(SIG_SETMASK, &before_, nullptr);
}

void discard_partial_outputs() {
  constexpr int kMostMilliseconds = 10'000;
  block_signals(nullptr);
  // The lock's holder may be waiting for something that the interrupted thread has, such as the
  // heap.
  for (int waited = 0; outputs_are_locked.test_and_set(); ++waited) {
    if (waited == kMostMilliseconds) return;
    sleep_a_millisecond();
  }
  if (unfinished_outputs == nullptr) return;
  for (const Path& path : *unfinished_outputs) remove_tree(AT_FDCWD, path.c_str());
}

PartialOutput::PartialOutput(const Path& destination) {
  remove_abandoned(destination.parent_path(), destination.filename().string() + ".");
  const std::string stem = fs::absolute(destination);
  const DeferSignals lock;
  // A writer of the same output in another container may have the same PID.
  for (int64_t number = getpid(); path_.empty() || status_of(path_); number += kPidLimit)
    path_ = fmt::format("{}.{}{}", stem, number, kPartialSuffix);
  if (unfinished_outputs == nullptr) unfinished_outputs = new std::set<Path>;
  unfinished_outputs->insert(path_);
}

PartialOutput::~PartialOutput() {
  remove_tree(AT_FDCWD, path_.c_str());
  const DeferSignals lock;
  unfinished_outputs->erase(path_);
}

void PartialOutput::commit_as(const Path& destination, IfTaken if_taken) const {
  {
    const DeferSignals lock;
    // The name was free when the writing began, but that may have been an hour ago.
    if (if_taken == IfTaken::kRefuse) reject_if_taken(destination);
    if (std::rename(path_.c_str(), destination.c_str()) != 0)
      fail("cannot write {}: {}", destination.string(), last_error());
  }
  sync_to_disk(fs::absolute(destination).parent_path());
}

ParentFolders::ParentFolders(const Path& output) {
  const Path parent = fs::absolute(output).parent_path();
  for (Path folder = parent; !status_of(folder); folder = folder.parent_path())
    made_.push_back(folder);
  make_folder(parent);
}

ParentFolders::~ParentFolders() {
  for (const Path& folder : made_) rmdir(folder.c_str());
}

bool is_partial_name(const Path& path) { return path.extension() == kPartialSuffix; }

void mark_in_use(int descriptor) { flock(descriptor, LOCK_EX | LOCK_NB); }

void remove_abandoned(const Path& folder, std::string_view prefix) {
  std::error_code ignored;
  for (const Path& path : fs::directory_iterator(
           folder.empty() ? fs::current_path() : fs::absolute(folder), ignored)) {
    if (is_partial_name(path) && path.filename().string().starts_with(prefix) && is_abandoned(path))
      remove_tree(AT_FDCWD, path.c_str());
  }
}

}  // namespace kiln
