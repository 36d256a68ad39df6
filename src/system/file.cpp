#include "system/file.h"

#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <bit>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/check.h"
#include "system/progress_counter.h"

namespace kiln {
namespace {

static_assert(std::endian::native == std::endian::little, "all formats are little-endian");

FileStatus converted(const struct stat& status) {
  const auto nanoseconds = [](const timespec& time) {
    // Unsigned arithmetic wraps for dates centuries away, which keeps them distinct enough.
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  return {{status.st_dev, status.st_ino},
          status.st_size,
          nanoseconds(status.st_mtim),
          nanoseconds(status.st_ctim),
          S_ISREG(status.st_mode)};
}

}  // namespace

Descriptor::~Descriptor() {
  if (*this) close(number_);
}

std::optional<FileStatus> status_of(const Path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? std::optional(converted(status)) : std::nullopt;
}

std::optional<FileStatus> status_of(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? std::optional(converted(status)) : std::nullopt;
}

MappedFile::MappedFile(Path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) reject("cannot open {}: {}", name(), last_error());
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    reject("{} is not a regular file", name());
  }
  if (status.st_size == 0) return;
  const auto size = static_cast<std::size_t>(status.st_size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) reject("cannot map {}: {}", name(), last_error());
  // The system lets the rest of the last page be read. Poisoning it makes AddressSanitizer report
  // a read past the end of the file.
  void* end = static_cast<char*>(data) + size;
  const auto slack = static_cast<std::size_t>(round_up(status.st_size, getpagesize())) - size;
  ASAN_POISON_MEMORY_REGION(end, slack);
  bytes_ = Tensor(data, {status.st_size}, DType::kU8, {data, [=](void* mapped) {
                                                         ASAN_UNPOISON_MEMORY_REGION(end, slack);
                                                         munmap(mapped, size);
                                                       }});
}

std::string_view MappedFile::text() const {
  return {bytes_.as<char>(), static_cast<std::size_t>(size())};
}

Tensor MappedFile::view(int64_t offset, const Shape& shape, DType dtype) const {
  const int64_t bytes = shape.size() * size_of(dtype);
  if (offset < 0 || offset > size() - bytes) {
    reject("{} is cut short: expected {} bytes at offset {}, but it has {} in all", name(), bytes,
           offset, size());
  }
  return bytes_.view(offset, shape, dtype);
}

std::string MappedFile::opening() const {
  if (size() == 0) return "it is empty";
  return fmt::format("its {} bytes start with \"{}\"", size(), escaped(text().substr(0, 16)));
}

void MappedFile::release_pages() const { madvise(bytes_.data(), size(), MADV_DONTNEED); }

FileWriter::FileWriter(Path path, IfTaken if_taken)
    : path_(std::move(path)), if_taken_(if_taken), partial_(path_) {
  if (std::filesystem::is_directory(path_))
    reject("cannot write {}: it is a folder", path_.string());
  if (if_taken == IfTaken::kRefuse) reject_if_taken(path_);
  const DeferSignals lock;
  file_.reset(std::fopen(partial_.path().c_str(), "wbe"));
  if (!file_) reject("cannot write {}: {}", path_.string(), last_error());
  mark_in_use(fileno(file_.get()));
}

void FileWriter::fail_with_errno() const {
  fail("cannot write {}: {}", path_.string(), last_error());
}

void FileWriter::write(std::string_view bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail_with_errno();
  note_progress();
}

void FileWriter::write(const Tensor& host) {
  write({static_cast<const char*>(host.data()), static_cast<std::size_t>(host.bytes())});
}

void FileWriter::rewind() {
  if (std::fseek(file_.get(), 0, SEEK_SET) != 0) fail_with_errno();
}

void FileWriter::close() {
  if (file_ && (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0))
    fail_with_errno();
  file_.reset();
}

void FileWriter::commit_as(const Path& path) {
  close();
  partial_.commit_as(path, if_taken_);
}

void write_file(const Path& path, std::string_view bytes) {
  FileWriter writer(path, IfTaken::kReplace);
  writer.write(bytes);
  writer.commit();
}

void write_folder(const Path& path, const std::function<void(const Path&)>& fill) {
  reject_if_taken(path);
  Path whole = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  if (!whole.has_filename()) whole = whole.parent_path();
  const ParentFolders parents(whole);
  const PartialOutput partial(whole);
  make_folder(partial.path());
  const Descriptor folder(open(partial.path().c_str(), O_RDONLY | O_CLOEXEC));
  mark_in_use(folder.get());
  fill(partial.path());
  partial.commit_as(whole, IfTaken::kRefuse);
}

void make_folder(const Path& path) {
  const DeferSignals lock;
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) reject("cannot create the folder {}: {}", path.string(), error.message());
}

void remove_folder(const Path& path) {
  const PartialOutput doomed(path);
  {
    const DeferSignals lock;
    std::filesystem::rename(path, doomed.path());
  }
  std::filesystem::remove_all(doomed.path());
}

void sync_to_disk(const Path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (file && fsync(file.get()) != 0 && errno != EINVAL)
    fail("cannot write {}: {}", path.string(), last_error());
}

bool is_taken(const Path& path) {
  namespace fs = std::filesystem;
  return fs::exists(fs::symlink_status(path)) && !(fs::is_directory(path) && fs::is_empty(path));
}

void reject_if_taken(const Path& path) {
  if (is_taken(path)) reject("{} exists already; remove it or choose another name", path.string());
}

std::string last_error() { return std::generic_category().message(errno); }

std::string escaped(std::string_view bytes) {
  std::string shown;
  for (const char c : bytes) {
    shown += c >= ' ' && c <= '~' ? std::string(1, c)
                                  : fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
  }
  return shown;
}

uint32_t crc32_of(std::string_view bytes, uint32_t before) {
  return bytes.empty()
             ? before
             : crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

int32_t magic_of(const MappedFile& file) {
  return file.size() < 4 ? 0 : *file.view(0, {1}, DType::kI32).as<int32_t>();
}

LlmcHeader LlmcHeader::read(const MappedFile& file, int32_t magic, std::string_view kind) {
  if (magic_of(file) != magic) {
    reject("{} is not {} (magic {}): {}", file.name(), kind, magic, file.opening());
  }
  LlmcHeader header;
  std::memcpy(header.words.data(), file.view(0, {kBytes}, DType::kU8).data(), kBytes);
  return header;
}

}  // namespace kiln
