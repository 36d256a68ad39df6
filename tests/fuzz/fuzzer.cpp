// libFuzzer's entry points. scripts/fuzz runs this for each parser.
//
// KILN_FUZZ_FOLDER names a new folder for the samples, and KILN_FUZZ_PARSER the parser. Its sample
// is copied to the folder's `corpus`. With no parser, their names are listed.

#include <fmt/core.h>

#include "parsers.h"
#include "system/environment.h"

namespace {

const kiln::test::Parser* chosen = nullptr;

kiln::Path folder() { return kiln::environment("KILN_FUZZ_FOLDER").value_or("fuzz"); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's own names.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const std::optional<std::string> name = kiln::environment("KILN_FUZZ_PARSER");
  for (const kiln::test::Parser& parser : kiln::test::all_parsers()) {
    if (!name) fmt::print("{}\n", parser.name);
    if (parser.name == name) chosen = &parser;
  }
  if (chosen == nullptr) std::exit(name ? 2 : 0);
  kiln::test::write_samples(folder());
  kiln::make_folder(folder() / "corpus");
  std::filesystem::copy(folder() / chosen->file, folder() / "corpus");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  std::ignore = chosen->accepts(folder(), {data, size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
