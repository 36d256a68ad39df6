#include "system/pci.h"

#include <fstream>

namespace kiln {

bool has_nvidia_card(const Path& devices) {
  std::error_code ignored;
  for (const Path& device : std::filesystem::directory_iterator(devices, ignored)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device / "vendor") >> vendor;
    std::ifstream(device / "class") >> kind;
    // Class 3 is the display controllers. NVIDIA also makes bridges and sound devices.
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;
  }
  return false;
}

}  // namespace kiln
