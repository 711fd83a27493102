#include "checks/storage/job_directories.hpp"

#include <pwd.h>
#include <unistd.h>

#include "base/files.hpp"
#include "base/regex.hpp"
#include "base/text.hpp"
#include "linkage/program.hpp"
#include "linkage/python/python_environment.hpp"

namespace gpucheck {
namespace {

struct PathSetting {
  std::string path;
  std::string variable;

  /// Appends `name` as os.path.join does.
  [[nodiscard]] PathSetting append_name(std::string_view name) const { return {fs::path{path} / name, variable}; }
};

using VariableNames = std::initializer_list<const char*>;

class DirectoryLocator {
 public:
  DirectoryLocator(const Environment& environment, const std::string& working_directory)
      : environment_{environment}, working_directory_{working_directory} {}

  /// Returns the first of `names` that is set, even if it is empty, as os.getenv does.
  [[nodiscard]] std::optional<PathSetting> find_setting(VariableNames names) const {
    for (const char* name : names) {
      if (auto value = find_env_variable(environment_, name)) return PathSetting{std::move(*value), name};
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<PathSetting> find_nonempty_setting(VariableNames names) const {
    for (const char* name : names) {
      if (auto setting = find_setting({name}); setting && !setting->path.empty()) return setting;
    }
    return std::nullopt;
  }

  /// Replaces "~" or "~user" as os.path.expanduser does.
  [[nodiscard]] std::string expand_user(const std::string& path) const {
    if (!path.starts_with('~')) return path;
    const std::size_t end = std::min(path.find('/'), path.size());
    std::optional<std::string> home = end == 1 ? find_env_variable(environment_, "HOME") : std::nullopt;
    if (!home) {
      const passwd* const entry = end == 1 ? ::getpwuid(::getuid()) : ::getpwnam(path.substr(1, end - 1).c_str());
      if (entry == nullptr) return path;
      home = entry->pw_dir;
    }
    const std::string expanded = home->substr(0, home->find_last_not_of('/') + 1) + path.substr(end);
    return expanded.empty() ? "/" : expanded;
  }

  /// Applies os.path.expanduser and then os.path.expandvars, as huggingface_hub does.
  [[nodiscard]] PathSetting expand_setting(const PathSetting& setting) const {
    const std::string path = expand_user(setting.path);
    if (!contains(path, "$")) return {path, setting.variable};
    const Regex reference{R"(\$(?:(\w+)|\{([^}]*)\}))"};
    std::string expanded;
    std::string_view rest = path;
    while (const auto match = reference.find_first_match(rest)) {
      const std::string name = fmt::format("{}{}", (*match)[1], (*match)[2]);
      expanded += rest.substr(0, match->begin);
      expanded += find_env_variable(environment_, name).value_or(std::string{(*match)[0]});
      rest.remove_prefix(match->end);
    }
    return {expanded + std::string{rest}, setting.variable};
  }

  [[nodiscard]] std::string make_absolute(const std::string& path) const {
    fs::path absolute;
    for (const fs::path& name : fs::path{working_directory_} / path) {
      if (!name.empty() && name != ".") absolute /= name;
    }
    return absolute;
  }

  [[nodiscard]] PathSetting locate_temporary_directory() const {
    return find_nonempty_setting({"TMPDIR", "TEMP", "TMP"}).value_or(PathSetting{"/tmp"});
  }

  // triton/knobs.py
  [[nodiscard]] PathSetting locate_triton_cache() const {
    if (auto setting = find_setting({"TRITON_CACHE_DIR"})) return *setting;
    return find_setting({"TRITON_HOME"}).value_or(PathSetting{expand_user("~")}).append_name(".triton/cache");
  }

  // torch/_inductor/runtime/cache_dir_utils.py
  [[nodiscard]] PathSetting locate_inductor_cache() const {
    if (auto setting = find_setting({"TORCHINDUCTOR_CACHE_DIR"})) return *setting;
    std::string user_name = get_user_name();
    std::ranges::replace_if(
        user_name,
        [](char character) {
          return contains(R"(\/:*?"<>|)", {&character, 1});
        },
        '_');
    return PathSetting{locate_temporary_directory().path}.append_name("torchinductor_" + user_name);
  }

  // torch/utils/cpp_extension.py
  [[nodiscard]] PathSetting locate_extension_cache() const {
    if (auto setting = find_setting({"TORCH_EXTENSIONS_DIR"})) return *setting;
    return locate_user_cache().append_name("torch_extensions");
  }

  // huggingface_hub/constants.py, datasets/config.py and transformers/utils/hub.py
  [[nodiscard]] PathSetting locate_hugging_face_cache(VariableNames names, std::string_view default_name) const {
    if (auto setting = find_setting(names)) return *setting;
    return expand_setting(find_setting({"HF_HOME"}).value_or(locate_user_cache().append_name("huggingface")))
        .append_name(default_name);
  }

  [[nodiscard]] bool is_flag_set(VariableNames names) const {
    const std::string value = to_lower_case(find_nonempty_setting(names).value_or(PathSetting{}).path);
    return value == "1" || value == "on" || value == "yes" || value == "true";
  }

 private:
  [[nodiscard]] PathSetting locate_user_cache() const {
    return find_setting({"XDG_CACHE_HOME"}).value_or(PathSetting{expand_user("~/.cache")});
  }

  // getpass.getuser
  [[nodiscard]] std::string get_user_name() const {
    if (const auto setting = find_nonempty_setting({"LOGNAME", "USER", "LNAME", "USERNAME"})) return setting->path;
    const passwd* const entry = ::getpwuid(::getuid());
    return entry != nullptr ? entry->pw_name : fmt::format("uid_{}", ::getuid());
  }

  const Environment& environment_;
  const std::string& working_directory_;
};

struct CacheLocation {
  DirectoryKind kind;
  PathSetting setting;
  bool is_configured = false;
  std::string_view package;                 // If it is installed, the job can use the default location.
  std::vector<std::string_view> importers;  // The modules that cannot work without the cache.
  DirectoryAccess access = DirectoryAccess::write;
};

std::vector<CacheLocation> locate_caches(const DirectoryLocator& locator, const JobPackages& packages) {
  using enum DirectoryKind;
  const auto is_set = [&](VariableNames names) { return locator.find_setting(names).has_value(); };
  const bool is_offline = locator.is_flag_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  const DirectoryAccess model_access = is_offline ? DirectoryAccess::list : DirectoryAccess::write;
  const VariableNames hub_variables{"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"};
  const PathSetting hub_cache = locator.expand_setting(locator.locate_hugging_face_cache(hub_variables, "hub"));
  // clang-format off
  std::vector<CacheLocation> caches{
      {triton, locator.locate_triton_cache(), is_set({"TRITON_CACHE_DIR", "TRITON_HOME"}), "triton", {"triton", "liger_kernel"}},
      {inductor, locator.locate_inductor_cache(), is_set({"TORCHINDUCTOR_CACHE_DIR"}), "torch", {"torch._inductor", "torch._dynamo"}},
      {extensions, locator.locate_extension_cache(), is_set({"TORCH_EXTENSIONS_DIR"}), "torch", {"torch.utils.cpp_extension"}},
      {hub, hub_cache, is_set(hub_variables) || is_set({"HF_HOME"}), "huggingface_hub", {}, model_access}};
  // clang-format on
  const auto legacy_cache =
      locator.find_setting({"TRANSFORMERS_CACHE", "PYTORCH_TRANSFORMERS_CACHE", "PYTORCH_PRETRAINED_BERT_CACHE"});
  if (legacy_cache && (packages.has_transformers_4 || packages.program == JobProgram::unknown))
    caches.push_back({transformers, *legacy_cache, true, "", {}, model_access});
  if (!is_offline && !locator.is_flag_set({"HF_HUB_DISABLE_XET"})) {
    caches.push_back(
        {xet, locator.locate_hugging_face_cache({"HF_XET_CACHE"}, "xet"), is_set({"HF_XET_CACHE"}), "hf_xet"});
  }
  // datasets creates lock files even when it is offline.
  caches.push_back({datasets, locator.locate_hugging_face_cache({"HF_DATASETS_CACHE"}, "datasets"),
                    is_set({"HF_DATASETS_CACHE"}), "datasets"});
  // Only a model with remote code uses this cache, so its default location is not tested.
  if (const auto setting = locator.find_setting({"HF_MODULES_CACHE"})) caches.push_back({modules, *setting, true});
  return caches;
}

/// Returns nullopt if the job does not use `cache`.
std::optional<DirectoryUse> infer_cache_use(const CacheLocation& cache, const JobPackages& packages,
                                            const std::vector<std::string>& imported_modules) {
  for (const std::string& name : imported_modules) {
    for (const std::string_view importer : cache.importers) {
      if (name == importer || name.starts_with(fmt::format("{}.", importer))) return DirectoryUse::required;
    }
  }
  if (cache.is_configured) return DirectoryUse::configured;
  if (packages.names.contains(cache.package)) return DirectoryUse::installed;
  const bool is_main_cache = get_kind_info(cache.kind).is_compile_cache || cache.kind == DirectoryKind::hub;
  return packages.program == JobProgram::unknown && is_main_cache ? std::optional{DirectoryUse::possible}
                                                                  : std::nullopt;
}

}  // namespace

const DirectoryKindInfo& get_kind_info(DirectoryKind kind) {
  static constexpr auto infos = std::to_array<DirectoryKindInfo>({
      {"the temporary directory", "TMPDIR"},
      {"the Triton cache", "TRITON_CACHE_DIR", true},
      {"the Inductor cache", "TORCHINDUCTOR_CACHE_DIR", true},
      {"the PyTorch extension cache", "TORCH_EXTENSIONS_DIR", true},
      {"the Hugging Face Hub cache", "HF_HUB_CACHE"},
      {"the transformers cache", "TRANSFORMERS_CACHE"},
      {"the Hugging Face Xet cache", "HF_XET_CACHE"},
      {"the Hugging Face datasets cache", "HF_DATASETS_CACHE"},
      {"the Hugging Face modules cache", "HF_MODULES_CACHE"},
      {"the output directory"},
      {"the data directory"},
  });
  static_assert(infos.size() == get_enum_names(DirectoryKind{}).size());
  return infos.at(static_cast<std::size_t>(kind));
}

JobPackages find_job_packages(const std::string& program, const Environment& environment) {
  if (program.empty()) return {};
  ObjectStore store;
  if (resolve_program(store, environment, program).kind != Program::Kind::python)
    return {.program = JobProgram::native};
  JobPackages packages{.program = JobProgram::python};
  const PythonEnvironment python{store, program, environment};
  for (const char* name : {"torch", "triton", "huggingface_hub", "hf_xet", "datasets"}) {
    if (python.has_package(name)) packages.names.emplace(name);
  }
  packages.has_transformers_4 = !python.expand_glob("transformers-[0-4].*-info").empty();
  return packages;
}

std::vector<JobDirectory> list_job_directories(const Settings& settings, const JobPackages& packages,
                                               const Environment& environment, const std::string& working_directory) {
  const DirectoryLocator locator{environment, working_directory};
  const PathSetting temporary = locator.locate_temporary_directory();
  std::vector<JobDirectory> directories{
      {DirectoryKind::temporary, locator.make_absolute(temporary.path), temporary.variable, DirectoryUse::configured}};
  for (const CacheLocation& cache : locate_caches(locator, packages)) {
    const std::optional<DirectoryUse> use = infer_cache_use(cache, packages, settings.libraries.modules);
    if (!use) continue;
    // Triton raises an error for an empty path. The other packages use the working directory.
    const bool is_rejected = cache.kind == DirectoryKind::triton && cache.setting.path.empty();
    directories.push_back({cache.kind, is_rejected ? "" : locator.make_absolute(cache.setting.path),
                           cache.setting.variable, *use, cache.access});
  }
  // No shell expands "~" in a config file or in --output-dir=~/runs.
  for (const OutputDirectory& output : settings.storage.output_directories) {
    directories.push_back({.kind = DirectoryKind::output,
                           .path = locator.make_absolute(locator.expand_user(output.path)),
                           .access = DirectoryAccess::write_durably,
                           .required_bytes = output.required_bytes});
  }
  for (const std::string& path : settings.storage.data_directories) {
    directories.push_back({.kind = DirectoryKind::data,
                           .path = locator.make_absolute(locator.expand_user(path)),
                           .access = DirectoryAccess::read_files});
  }
  return directories;
}

std::vector<JobDirectory> list_alternative_directories(const Environment& environment,
                                                       const std::string& working_directory) {
  const DirectoryLocator locator{environment, working_directory};
  std::vector<JobDirectory> directories;
  for (const std::string& path :
       std::vector<std::string>{locator.locate_temporary_directory().path, "/tmp", "/var/tmp", working_directory}) {
    const std::string absolute = locator.make_absolute(path);
    if (std::ranges::count(directories, absolute, &JobDirectory::path) == 0) directories.push_back({.path = absolute});
  }
  return directories;
}

}  // namespace gpucheck
