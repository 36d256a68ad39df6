#include "system/log_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "core/check.h"
#include "system/log.h"

namespace kiln {
namespace {

constexpr mode_t kEveryone = 0666;  // The user's umask narrows it.

int open_lock_file(const Path& folder) {
  make_folder(folder);
  // The lock is on a file and not on the folder, since NFS locks only what is open for writing.
  return open((folder / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kEveryone);
}

}  // namespace

LogFile::LogFile(Path path)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, kEveryone)) {
  if (!file_) reject("cannot write {}: {}", path_.string(), last_error());
}

void LogFile::append_bytes(std::string_view bytes) const {
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t count = write(file_.get(), rest.data(), rest.size());
    if (count < 0 && errno != EINTR) fail("cannot write {}: {}", path_.string(), last_error());
    if (count > 0) rest.remove_prefix(count);
  }
}

FolderLock::FolderLock(const Path& folder) : file_(open_lock_file(folder)) {
  if (!file_) reject("cannot write in {}: {}", folder.string(), last_error());
  if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK)
      reject("{} is in use: another process is writing a run into it", folder.string());
    notice_once(fmt::format("cannot lock {} ({}), so start no second run in it", folder.string(),
                            last_error()));
    return;
  }
  remove_abandoned(folder, "");
}

}  // namespace kiln
