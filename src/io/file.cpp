#include "io/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/check.h"

namespace kiln {
namespace {

static_assert(std::endian::native == std::endian::little, "all formats are little-endian");

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

MappedFile::MappedFile(Path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) reject("cannot open {}: {}", name(), last_error());
  const std::shared_ptr<void> closer(nullptr, [descriptor](void*) { close(descriptor); });
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    reject("{} is not a regular file", name());
  }
  if (status.st_size == 0) return;
  const auto size = static_cast<std::size_t>(status.st_size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) reject("cannot map {}: {}", name(), last_error());
  bytes_ = Tensor(data, {status.st_size}, DType::kU8,
                  {data, [size](void* mapped) { munmap(mapped, size); }});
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
  std::string shown;
  for (const char c : text().substr(0, 16)) {
    shown += c >= ' ' && c <= '~' ? std::string(1, c)
                                  : fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
  }
  return fmt::format("its {} bytes start with \"{}\"", size(), shown);
}

FileWriter::FileWriter(Path path)
    : path_(std::move(path)),
      partial_(fmt::format("{}.{}.partial", path_.string(), getpid())),
      file_(std::fopen(partial_.c_str(), "wb"), std::fclose) {
  if (!file_) reject("cannot write {}: {}", path_.string(), last_error());
  if (std::filesystem::is_directory(path_)) {
    std::filesystem::remove(partial_);
    reject("cannot write {}: it is a folder", path_.string());
  }
}

FileWriter::~FileWriter() {
  std::error_code ignored;
  std::filesystem::remove(partial_, ignored);
}

void FileWriter::fail_with_errno() const {
  fail("cannot write {}: {}", path_.string(), last_error());
}

void FileWriter::write(std::string_view bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail_with_errno();
}

void FileWriter::write(const Tensor& host) {
  write({static_cast<const char*>(host.data()), static_cast<std::size_t>(host.bytes())});
}

void FileWriter::commit() {
  if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0 ||
      std::rename(partial_.c_str(), path_.c_str()) != 0) {
    fail_with_errno();
  }
}

void write_file(const Path& path, std::string_view bytes) {
  FileWriter writer(path);
  writer.write(bytes);
  writer.commit();
}

void make_folder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) reject("cannot create the folder {}: {}", path.string(), error.message());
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

std::string_view LlmcHeader::bytes() const {
  return {reinterpret_cast<const char*>(words.data()), kBytes};
}

}  // namespace kiln
