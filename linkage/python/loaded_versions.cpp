#include "linkage/python/loaded_versions.hpp"

#include "linkage/auditor.hpp"
#include "linkage/vendor_versions.hpp"

namespace gpucheck {
namespace {

std::optional<LoadedVersion> identify_loaded_library(const ResolvedLibrary* library, const PythonEnvironment& python,
                                                     std::optional<Version> (*read_version)(const ElfObject&)) {
  if (library == nullptr) return std::nullopt;
  std::optional<Version> version = read_version(*library->file->elf);
  if (!version) version = parse_dotted_version(get_library_version(*library, &python));
  if (version->size() < 2) return std::nullopt;
  version->resize(2);
  return LoadedVersion{*library, *version};
}

}  // namespace

std::optional<LoadedVersion> find_loaded_cudnn(const LoaderModel& process, const PythonEnvironment& python) {
  // libcudnn.so forwards the version query to its base library, unless it is a monolithic build.
  for (const char* soname : {"libcudnn_graph.so.9", "libcudnn_ops_infer.so.8", "libcudnn.so.9", "libcudnn.so.8"}) {
    if (const ResolvedLibrary* library = process.find_object(soname))
      return identify_loaded_library(library, python, read_cudnn_version);
  }
  return std::nullopt;
}

std::optional<LoadedVersion> find_loaded_nccl(const LoaderModel& process, const PythonEnvironment& python) {
  return identify_loaded_library(process.find_object("libnccl.so.2"), python, read_nccl_version);
}

}  // namespace gpucheck
