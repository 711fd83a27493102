#include "linkage/cuda_toolkit.hpp"

#include <algorithm>

#include "linkage/vendor_versions.hpp"

namespace gpucheck {
namespace {

constexpr std::pair<int, int> first_cuda_version_by_architecture[]{
    {70, 9000},  {75, 10000},  {80, 11000},  {86, 11010},  {87, 11040},  {89, 11080},
    {90, 11080}, {100, 12080}, {103, 12090}, {110, 13000}, {120, 12080}, {121, 12090}};

}  // namespace

int read_cuda_tool_version(ObjectStore& store, const std::string& path) {
  const ObjectFile& file = store.open_object(path);
  if (!file.elf) return 0;
  const Version version = find_version_after(file.elf->get_section(".rodata"), "Cuda compilation tools, release ");
  return version.size() == 2 && std::ranges::max(version) < 100 ? version[0] * 1000 + version[1] * 10 : 0;
}

CudaToolkit read_cuda_toolkit(ObjectStore& store, const std::string& home) {
  FileTree& files = store.files;
  const std::string nvcc = join_path(home, "bin/nvcc");
  CudaToolkit toolkit{.home = home,
                      .has_nvcc = files.get_status(nvcc).is_file() && files.get_status(nvcc).has_execute_permission()};
  if (!toolkit.has_nvcc) return toolkit;
  toolkit.version = read_cuda_tool_version(store, nvcc);

  // conda installs the headers only under targets/.
  for (const char* directory : {"include", "targets/x86_64-linux/include", "targets/sbsa-linux/include"}) {
    const std::string include = join_path(home, directory);
    if (!files.get_status(include + "/cuda_runtime_api.h").is_file()) continue;
    const auto read_number = [&](const char* header, std::string_view key) {
      const Version number = find_version_after(files.read_text_file(include + header).value_or(""), key);
      return number.empty() ? 0 : number.front();
    };
    toolkit.has_headers = true;
    toolkit.max_gcc_version = read_number("/crt/host_config.h", "#if __GNUC__ > ");
    // Debian's nvcc is a shell script.
    if (toolkit.version == 0) toolkit.version = read_number("/cuda_runtime_api.h", "#define CUDART_VERSION");
    break;
  }
  return toolkit;
}

int get_first_cuda_version(int architecture) {
  for (const auto& [known_architecture, cuda_version] : first_cuda_version_by_architecture) {
    if (known_architecture == architecture) return cuda_version;
  }
  return 0;
}

int get_max_architecture(int cuda_version) {
  int max_architecture = 0;
  for (const auto& [architecture, first_version] : first_cuda_version_by_architecture) {
    if (first_version <= cuda_version) max_architecture = architecture;
  }
  return max_architecture;
}

bool can_compile_for(int cuda_version, int architecture) {
  const int min_architecture = cuda_version >= 13000 ? 75 : cuda_version >= 12000 ? 50 : 0;
  return cuda_version == 0 ||
         (architecture >= min_architecture && cuda_version >= get_first_cuda_version(architecture));
}

}  // namespace gpucheck
