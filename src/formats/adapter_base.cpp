#include "formats/adapter_base.h"

#include <mutex>

#include "formats/checksums.h"
#include "formats/hf_names.h"
#include "formats/peft_config.h"
#include "formats/run_files.h"
#include "system/json.h"

namespace kiln {
namespace {

constexpr int kVersion = 1;
constexpr std::string_view kCopyPrefix = "base_";

/// The CRC-32 of the CRC-32s of its pieces, so that all cores can take part.
uint32_t checksum_of(const Tensor& tensor) {
  constexpr int64_t kPiece = 1 << 20;
  const std::string_view bytes(static_cast<const char*>(tensor.data()), tensor.bytes());
  std::vector<uint32_t> sums(ceil_div(tensor.bytes(), kPiece));
#pragma omp parallel for
  for (int64_t i = 0; i < std::ssize(sums); ++i)
    sums[i] = crc32_of(bytes.substr(i * kPiece, kPiece));
  return crc32_of(bytes_of(std::span(sums)));
}

}  // namespace

bool is_base_copy(const Path& folder) {
  const std::string name = folder.filename();
  return name.starts_with(kCopyPrefix) && name.size() == kCopyPrefix.size() + 8 &&
         status_of(folder / kChecksumsName);
}

std::string name_for_base_copy(const Path& folder) {
  if (is_base_copy(folder)) return folder.filename();
  return fmt::format("{}{:08x}", kCopyPrefix, crc32_of(MappedFile(folder / kChecksumsName).text()));
}

std::string base_named_by(const Path& adapter) {
  const std::string named = read_peft_config(adapter / kAdapterConfigName).base;
  const Path beside = std::filesystem::canonical(adapter).parent_path() / Path(named).filename();
  return is_base_copy(beside) ? beside.string() : named;
}

AdapterBase AdapterBase::kept_in(const Path& run) const {
  if (!write_copy) return *this;
  // A checkpoint and a best model may be written at the same time.
  static std::mutex copying;
  const std::scoped_lock lock(copying);
  AdapterBase kept = *this;
  kept.name = run / copy_name;
  if (!is_base_copy(kept.name)) write_copy(kept.name);
  return kept;
}

AdapterBase AdapterBase::read(const Path& folder, std::string name) {
  AdapterBase base{std::move(name)};
  if (!std::filesystem::exists(folder / kAdapterBaseName)) return base;
  const MappedFile file(folder / kAdapterBaseName);
  read_json_object(file.text(), file.name(), [&](const ParsedJson& json) {
    if (json.at("version") != kVersion) {
      reject("{} has version {}, and this kiln reads {}; use a newer kiln", file.name(),
             excerpt(json.at("version")), kVersion);
    }
    base.shape = json.at("shape");
    base.seed = whole_number(json.at("seed"), 0, INT64_MAX, file.name(), "seed");
    base.is_nf4 = json.contains("nf4") ? json.at("nf4").get<bool>()
                                       : flag_of_run(folder, "--quantize") == "nf4";
    for (const auto& [tensor, sum] : json.at("checksums").items())
      (*base.checksums)[tensor] = whole_number(sum, 0, UINT32_MAX, file.name(), tensor);
  });
  return base;
}

void AdapterBase::write(const Path& folder) const {
  write_file(folder / kAdapterBaseName, to_lines({{"format", "kiln-adapter-base"},
                                                  {"version", kVersion},
                                                  {"shape", shape},
                                                  {"seed", seed},
                                                  {"nf4", is_nf4},
                                                  {"checksums", *checksums}}));
}

WeightSource AdapterBase::watching(WeightSource base) const {
  base.read = [own = *this, read = base.read,
               family = base.config.family](const Parameter& parameter) {
    Tensor tensor = read(parameter);
    const uint32_t sum = checksum_of(tensor);
    if (own.checksums->emplace(parameter.name(), sum).first->second != sum)
      own.reject_change(fmt::format("its {} has other values", hf_name(parameter, *family).name));
    return tensor;
  };
  return base;
}

void AdapterBase::reject_change(const std::string& what) const {
  reject(
      "the adapter's base, {}, has changed since the adapter was trained: {}. To use it all the "
      "same, delete {} and checksums.txt from a copy of the adapter",
      name, what, kAdapterBaseName);
}

}  // namespace kiln
