#include "linkage/python/backends.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "linkage/python/conda_prefix.hpp"
#include "linkage/python/host_toolchain.hpp"
#include "linkage/python/installer.hpp"
#include "linkage/python/loaded_versions.hpp"
#include "linkage/vendor_versions.hpp"

namespace gpucheck {
namespace {

BackendSelection make_rejection(Cause cause, std::string summary, std::string evidence, std::string fix) {
  return {.finding = Finding{
              .cause = cause, .summary = std::move(summary), .evidence = {std::move(evidence)}, .fix = std::move(fix)}};
}

/// Returns "flash-attn 2.8.3", or only `name` if the package has no metadata.
std::string get_package_label(const PythonJob& job, const std::string& name) {
  const Distribution* package = job.python.find_distribution(name);
  return package == nullptr ? name : package->get_label();
}

/// Returns "name==2.8.3" for the `comparison` "==". Omits a local version, which no index has.
std::string make_relative_requirement(const PythonJob& job, const std::string& name, std::string_view comparison) {
  const Distribution* package = job.python.find_distribution(name);
  if (package == nullptr) return name;
  return fmt::format("{}{}{}", name, comparison, package->version.substr(0, package->version.find('+')));
}

std::string format_source_build_command(const PythonJob& job, const std::string& requirement) {
  return format_install_command(job.python, {requirement},
                                {.should_reinstall = true,
                                 .should_skip_dependencies = true,
                                 .should_build_from_source = true,
                                 .should_isolate_build = false}) +
         "  # compiles for the installed PyTorch, which needs nvcc";
}

/// Returns the `tags` entry, such as 128 for CUDA 12.8, with the major version of `tag`: the nearest one that is not
/// newer, or else the oldest one.
std::optional<int> find_nearest_cuda_tag(std::set<int> tags, int tag) {
  std::erase_if(tags, [tag](int other) { return other / 10 != tag / 10; });
  if (tags.empty()) return std::nullopt;
  return *tags.begin() > tag ? *tags.begin() : *std::prev(tags.upper_bound(tag));
}

BackendSelection select_bitsandbytes_backend(const PythonJob& job, const std::string& directory) {
  const int cuda_version = job.get_torch_cuda_version();
  const std::string source = job.read_package_file("bitsandbytes", "cextension.py");
  if (cuda_version == 0 || source.empty()) return {};
  FileTree& files = job.auditor.store.files;
  const auto get_path = [&](const auto& tag) { return fmt::format("{}/libbitsandbytes_cuda{}.so", directory, tag); };
  std::set<int> tags;
  for (const DirectoryEntry& entry : files.list_directory(directory).entries) {
    const Version tag = find_version_after(entry.name, "libbitsandbytes_cuda");
    if (!tag.empty() && tag[0] < 1000 && files.get_status(get_path(tag[0])).is_file()) tags.insert(tag[0]);
  }

  const int torch_tag = cuda_version / 1000 * 10 + cuda_version % 1000 / 10;
  const std::optional<int> nearest_tag = find_nearest_cuda_tag(tags, torch_tag);
  const int default_tag = contains(source, "_find_cuda_libs") ? nearest_tag.value_or(torch_tag) : torch_tag;
  const std::string override_tag = job.get_variable("BNB_CUDA_VERSION");
  const std::string path = override_tag.empty() ? get_path(default_tag) : get_path(override_tag);

  std::string fix;
  if (!override_tag.empty() && tags.contains(default_tag)) {
    fix = "unset BNB_CUDA_VERSION";
  } else if (nearest_tag && get_path(*nearest_tag) != path) {
    fix = fmt::format("export BNB_CUDA_VERSION={}  # minor releases of CUDA are compatible", *nearest_tag);
  }
  if (files.get_status(path).is_file()) {
    BackendSelection selection{.process = job.get_torch()->process, .advice = override_tag.empty() ? "" : fix};
    selection.problems = selection.process->open_library(path);
    return selection;
  }
  if (fix.empty()) {
    const char* comparison = tags.empty() ? "==" : torch_tag > *tags.rbegin() ? ">" : "<";
    std::vector<std::string> requirements{make_relative_requirement(job, "bitsandbytes", comparison)};
    // Another release can have other requirements. The pin keeps PyTorch.
    if (!tags.empty()) requirements.push_back(make_relative_requirement(job, "torch", "=="));
    fix = (override_tag.empty() ? "" : "unset BNB_CUDA_VERSION && ") +
          format_install_command(job.python, requirements,
                                 {.should_reinstall = tags.empty(), .should_skip_dependencies = tags.empty()});
  }
  std::vector<std::string> releases;
  releases.reserve(tags.size());
  for (const int tag : tags) releases.push_back(fmt::format("{}.{}", tag / 10, tag % 10));
  BackendSelection selection =
      make_rejection(Cause::library_mismatch,
                     fmt::format("{} has no binary for {}, so quantization and 8-bit optimizers would fail",
                                 get_package_label(job, "bitsandbytes"),
                                 override_tag.empty() ? "PyTorch's CUDA " + format_cuda_version(cuda_version)
                                                      : "BNB_CUDA_VERSION=" + quote_shell_argument(override_tag)),
                     path + " does not exist", fix);
  if (!tags.empty()) selection.finding->evidence.push_back(fmt::format("it has CUDA {}", fmt::join(releases, ", ")));
  return selection;
}

bool is_missing_ffmpeg_library(const LoadProblem& problem) {
  return problem.kind == LoadProblem::Kind::missing && starts_with_any(problem.library, {"libav", "libsw"});
}

std::string format_ffmpeg_advice(const PythonJob& job, int min_version, int max_version) {
  const std::string requirement = fmt::format("'ffmpeg>={},<{}'", min_version, max_version + 1);
  FileTree& files = job.auditor.store.files;
  // The RPATH of conda's Python contains its prefix.
  if (const std::optional<CondaPrefix> conda = CondaPrefix::open(job.python)) {
    return fmt::format("{} install -y -p {} -c conda-forge {}", quote_shell_argument(conda->get_executable()),
                       quote_shell_argument(job.python.prefix), requirement);
  }
  // The system's FFmpeg is either absent or a release that torchcodec does not support.
  if (files.expand_glob("/usr/lib*/libavutil.so.*").empty() && files.expand_glob("/usr/lib/*/libavutil.so.*").empty())
    return format_system_install_command(files, "ffmpeg", "ffmpeg-free");
  return fmt::format(
      "conda create -y -p ~/ffmpeg -c conda-forge {} && "
      "export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}$HOME/ffmpeg/lib",
      requirement);
}

BackendSelection select_torchcodec_backend(const PythonJob& job, const std::string& directory) {
  // Maps an FFmpeg major version to its libraries. The others need the core library, so it is first.
  std::map<int, std::vector<std::string>, std::greater<>> variants;
  for (const char* stem : {"", "_decoder", "_core", "_custom_ops", "_pybind_ops"}) {
    for (const DirectoryEntry& entry : job.auditor.store.files.list_directory(directory).entries) {
      if (matches_glob(fmt::format("libtorchcodec{}[0-9].so", stem), entry.name))
        variants[entry.name[entry.name.size() - 4] - '0'].push_back(join_path(directory, entry.name));
    }
  }
  BackendSelection selection;
  LoaderModel base_process = job.get_torch()->process;
  // Releases that decode images load that library on import, with or without FFmpeg.
  if (const std::string path = job.find_package_file("torchcodec", "libtorchcodec_image.so"); !path.empty())
    selection.problems = base_process.open_library(path);
  if (!selection.problems.empty()) return selection;
  for (const auto& [ffmpeg_version, paths] : variants) {
    LoaderModel process = base_process;
    LoadProblems problems;
    for (const std::string& path : paths) {
      if (problems.empty()) problems = process.open_library(path);
    }
    if (problems.empty()) return {.process = std::move(process)};
    // The variant whose FFmpeg is installed has the real cause. Otherwise the first one stands for all.
    if (selection.problems.empty() || (std::ranges::any_of(selection.problems, is_missing_ffmpeg_library) &&
                                       std::ranges::none_of(problems, is_missing_ffmpeg_library)))
      selection.problems = std::move(problems);
  }
  if (std::ranges::any_of(selection.problems, is_missing_ffmpeg_library)) {
    std::erase_if(selection.problems, std::not_fn(is_missing_ffmpeg_library));
    selection.outcome = fmt::format("needs FFmpeg {} to {}", variants.rbegin()->first, variants.begin()->first);
    selection.advice = format_ffmpeg_advice(job, variants.rbegin()->first, variants.begin()->first);
    // Later releases decode images without FFmpeg.
    selection.is_optional = contains(job.read_package_file("torchcodec", "_core/ops.py"), "_FFMPEG_AVAILABLE = False");
  }
  return selection;
}

/// The wheels of Transformer Engine are a meta package, a core library for one CUDA major version, and an extension for
/// each framework. Its import asserts that they have the same version. A source build is a single distribution.
BackendSelection check_transformer_engine_wheels(const PythonJob& job, const std::string& directory, bool has_core) {
  const Distribution* meta = job.python.find_distribution("transformer-engine");
  const int cuda_major = job.get_torch()->cuda_version / 1000;
  if (meta == nullptr || cuda_major == 0) return {};
  const std::string core_name = fmt::format("transformer-engine-cu{}", cuda_major);
  const std::string install_core = format_install_command(job.python, {core_name + "==" + meta->version},
                                                          {.should_reinstall = true, .should_skip_dependencies = true});
  const std::string summary = meta->get_label() + " would not load: ";
  for (const Distribution& package : job.python.get_distributions()) {
    if (!matches_any_glob(package.name, "transformer-engine-cu[0-9][0-9] transformer-engine-torch")) continue;
    const bool is_core = package.name != "transformer-engine-torch";
    if (is_core && package.name != core_name) {
      // Both write the same file, so the other is harmless if the matching one was installed last.
      const Distribution* core = job.python.find_distribution(core_name);
      if (core != nullptr && core->version == package.version && core->installed_at >= package.installed_at) continue;
      return make_rejection(Cause::library_mismatch, summary + "its core library is for another CUDA than PyTorch",
                            fmt::format("{} is installed, and PyTorch was built for CUDA {}", package.get_label(),
                                        format_cuda_version(job.get_torch()->cuda_version)),
                            format_uninstall_command(job.python, {package.name}) + " && " + install_core);
    }
    if (package.version == meta->version) continue;
    return make_rejection(
        Cause::library_mismatch, summary + "its packages have different versions",
        package.get_label() + " is installed",
        is_core ? install_core : format_source_build_command(job, package.name + "==" + meta->version));
  }
  if (has_core) return {};
  return make_rejection(Cause::library_missing, summary + "its core library is not installed",
                        directory + " has no libtransformer_engine.so", install_core);
}

/// Transformer Engine opens these libraries itself, from NVIDIA's wheels or from a toolkit.
void preload_transformer_engine_dependency(const PythonJob& job, const std::string& soname, LoaderModel& process) {
  std::vector<std::string> copies = job.python.expand_glob("nvidia/*/lib/" + soname);
  for (const char* variable : {"CUDNN_HOME", "CUDNN_PATH", "CUDA_HOME", "CUDA_PATH", ""}) {
    const std::string root = *variable == '\0' ? "/usr/local/cuda" : job.get_variable(variable);
    for (const char* lib : {"/lib64/", "/lib/"}) {
      if (!root.empty()) copies.push_back(root + lib + soname);
    }
  }
  for (const std::string& copy : copies) {
    if (process.open_library(copy, LoaderModel::Scope::global).empty()) return;
  }
}

BackendSelection select_transformer_engine_backend(const PythonJob& job, const std::string& directory) {
  FileTree& files = job.auditor.store.files;
  const auto find_binary = [&](const char* pattern) {
    for (const std::string& location : {directory, directory + "/wheel_lib", get_parent_directory(directory)}) {
      for (const DirectoryEntry& entry : files.list_directory(location).entries) {
        if (matches_glob(pattern, entry.name)) return join_path(location, entry.name);
      }
    }
    return std::string{};
  };
  const std::string source = job.read_package_file("transformer_engine", "common/__init__.py");
  if (source.empty()) return {};
  const std::string core = find_binary("libtransformer_engine*.so");
  BackendSelection selection = check_transformer_engine_wheels(job, directory, !core.empty());
  if (selection.finding || core.empty()) return selection;

  const std::string label = get_package_label(job, "transformer-engine");
  const std::string extension = find_binary("transformer_engine_torch*.so");
  if (extension.empty()) {
    if (!find_binary("transformer_engine_jax*.so").empty()) return {};
    const Distribution* meta = job.python.find_distribution("transformer-engine");
    const std::string requirement = "transformer-engine-torch" + (meta == nullptr ? "" : "==" + meta->version);
    return make_rejection(Cause::library_missing, label + " has no extension for PyTorch",
                          directory + " has no transformer_engine_torch module",
                          format_source_build_command(job, requirement));
  }

  LoaderModel& process = selection.process.emplace(job.get_torch()->process);
  for (const LoadProblem& problem : process.open_library(core, LoaderModel::Scope::global)) {
    if (problem.kind == LoadProblem::Kind::missing && find_toolkit_library(problem.library) != nullptr)
      preload_transformer_engine_dependency(job, problem.library, process);
  }
  selection.problems = process.open_library(core, LoaderModel::Scope::global);
  if (!selection.problems.empty()) {
    // The core library is opened with RTLD_LAZY, so an undefined function fails only if it is called.
    std::erase_if(selection.problems, [](const auto& problem) { return problem.kind == LoadProblem::Kind::symbol; });
    return selection;
  }
  selection.problems = process.open_library(extension);

  Version min_cudnn = find_version_after(source, "\nMIN_CUDNN_VERSION");
  min_cudnn.resize(2);
  const std::optional<LoadedVersion> cudnn = find_loaded_cudnn(process, job.python);
  if (!selection.problems.empty() || !cudnn || cudnn->version >= min_cudnn) return selection;
  return make_rejection(
      Cause::library_mismatch, fmt::format("{} would not load: it needs cuDNN {}", label, fmt::join(min_cudnn, ".")),
      fmt::format("{} is cuDNN {}", cudnn->library.path, fmt::join(cudnn->version, ".")),
      format_install_command(job.python,
                             {fmt::format("nvidia-cudnn-cu{}>={},<{}", job.get_torch()->cuda_version / 1000,
                                          fmt::join(min_cudnn, "."), min_cudnn[0] + 1)},
                             {.should_skip_dependencies = true}));
}

/// The kernels are a top-level module, which the general audit loads if it exists.
BackendSelection select_flash_attention_backend(const PythonJob& job, const std::string& directory) {
  const std::string module = "flash_attn_2_cuda";
  const std::string source = job.read_package_file("flash_attn", "flash_attn_interface.py");
  if (job.get_torch_cuda_version() == 0 || !contains(source, "import " + module) || job.python.find_package(module) ||
      job.get_variable("FLASH_ATTENTION_TRITON_AMD_ENABLE") == "TRUE")
    return {};
  const std::vector<std::string> other_builds = job.python.expand_glob(module + ".*.so");
  return make_rejection(other_builds.empty() ? Cause::library_missing : Cause::library_mismatch,
                        fmt::format("{} would not load: it has no CUDA kernels for Python {}",
                                    get_package_label(job, "flash-attn"), job.python.version),
                        other_builds.empty() ? fmt::format("{} imports {}, which FLASH_ATTENTION_SKIP_CUDA_BUILD omits",
                                                           directory, module)
                                             : "the only build is " + other_builds.front(),
                        format_source_build_command(job, make_relative_requirement(job, "flash-attn", "==")));
}

/// The general audit loads xformers' extension. This checks how it was built, and which FlashAttention it selects.
BackendSelection select_xformers_backend(const PythonJob& job, const std::string& directory) {
  if (job.get_torch_cuda_version() == 0) return {};
  const std::string label = get_package_label(job, "xformers");
  const std::string build = job.read_package_file("xformers", "cpp_lib.json");
  if (const bool lacks_cuda = contains(build, "\"cuda\": null");
      lacks_cuda || (!build.empty() && !job.python.find_extension_module(directory + "/_C"))) {
    return make_rejection(lacks_cuda ? Cause::library_mismatch : Cause::library_missing, label + " has no CUDA kernels",
                          directory + (lacks_cuda ? "/cpp_lib.json records a build without CUDA" : " has no _C.so"),
                          format_install_command(job.python, {make_relative_requirement(job, "xformers", "==")},
                                                 {.should_reinstall = true, .should_skip_dependencies = true}));
  }

  const std::string source = job.read_package_file("xformers", "ops/fmha/flash.py");
  const Version min_version = find_version_after(source, "FLASH_VER_MIN =");
  const Version max_version = find_version_after(source, "FLASH_VER_LAST =");
  const Version version = find_version_after(job.read_package_file("flash_attn", "__init__.py"), "__version__ =");
  const bool is_bundled = job.python.find_extension_module(directory + "/_C_flashattention").has_value();
  if (is_bundled || version.empty() || max_version.empty() || (version >= min_version && version <= max_version) ||
      job.get_variable("XFORMERS_IGNORE_FLASH_VERSION_CHECK") == "1")
    return {};
  return make_rejection(
      Cause::library_mismatch,
      fmt::format("xformers.ops would not load: {} rejects flash-attn {}", label, fmt::join(version, ".")),
      fmt::format("it accepts {} to {}", fmt::join(min_version, "."), fmt::join(max_version, ".")),
      format_source_build_command(job, fmt::format("flash-attn=={}", fmt::join(max_version, "."))));
}

}  // namespace

BackendSelector find_backend_selector(std::string_view package) {
  constexpr std::pair<std::string_view, BackendSelector> selectors[]{
      {"bitsandbytes", select_bitsandbytes_backend},
      {"torchcodec", select_torchcodec_backend},
      {"transformer_engine", select_transformer_engine_backend},
      {"flash_attn", select_flash_attention_backend},
      {"xformers", select_xformers_backend}};
  for (const auto& [name, selector] : selectors) {
    if (name == package) return selector;
  }
  return nullptr;
}

}  // namespace gpucheck
