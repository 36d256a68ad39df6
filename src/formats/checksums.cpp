#include "formats/checksums.h"

#include <set>

#include "core/check.h"
#include "core/parse.h"
#include "system/log.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

}  // namespace

std::string checksum_line(const Path& file) {
  constexpr std::size_t kPiece = 4 << 20;
  const MappedFile mapped(file);
  uint32_t sum = 0;
  for (std::size_t first = 0; first < mapped.text().size(); first += kPiece) {
    sum = crc32_of(mapped.text().substr(first, kPiece), sum);
    mapped.release_pages();
  }
  return fmt::format("{:08x} {} {}", sum, mapped.size(), file.filename().string());
}

void write_checksums(const Path& folder) {
  std::string lines;
  for (const Path& path : std::set<Path>(fs::directory_iterator(folder), {}))
    lines += checksum_line(path) + "\n";
  write_file(folder / kChecksumsName, lines);
}

std::map<std::string, std::string> read_checksums(const Path& folder) {
  const MappedFile list(folder / kChecksumsName);
  std::map<std::string, std::string> lines;
  for (std::string_view rest = list.text(); !rest.empty();) {
    const std::string_view line = take_line(rest);
    lines.emplace(Path(line.substr(line.rfind(' ') + 1)).filename(), line);
  }
  return lines;
}

void remove_listed_files(const Path& folder) {
  const FileStatus list = status_of(folder / kChecksumsName).value_or(FileStatus());
  if (!list.is_regular || fs::is_symlink(folder)) return;
  const std::map<std::string, std::string> lines = read_checksums(folder);
  const auto is_own = [&](const Path& file) {
    const auto line = lines.find(file.filename());
    if (line == lines.end() || !fs::is_regular_file(fs::symlink_status(file))) return false;
    // The list was written last, so weights need be read only if they have been touched since. A
    // copy of the folder loses those times, so the files that people edit are always read.
    const bool is_untouched = file.extension() == ".safetensors" &&
                              status_of(file).value_or(FileStatus()).changed <= list.changed;
    return is_untouched || checksum_line(file) == line->second;
  };
  std::vector<Path> own;
  Path foreign;
  for (const Path& file : fs::directory_iterator(folder)) {
    if (file.filename() == kChecksumsName || is_own(file)) {
      own.push_back(file);
    } else {
      foreign = file;
    }
  }
  if (foreign.empty()) {
    remove_folder(folder);
    return;
  }
  for (const Path& file : own) fs::remove(file);
  notice_once(fmt::format("removed the model in {}, and left what kiln did not write, such as {}",
                          folder.string(), foreign.filename().string()));
}

}  // namespace kiln
