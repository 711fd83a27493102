#include "linkage/python/python_environment.hpp"

#include <elf.h>
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <set>

#include "base/files.hpp"
#include "base/text.hpp"
#include "linkage/python/package_metadata.hpp"

namespace gpucheck {
namespace {

bool is_identifier(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char character) {
    return std::isalnum(character) != 0 || character == '_' || character >= 0x80;
  });
}

/// Returns "3.11" for "libpython3.11.so.1.0" or "3.11.7", and "3.6" for "python3.6m". Empty if `text` has no version.
std::string parse_python_version(std::string_view text) {
  const std::size_t start = text.find_first_of("23");
  if (start == std::string_view::npos || text.substr(start + 1, 1) != ".") return {};
  std::size_t end = std::min(text.find_first_not_of("0123456789", start + 2), text.size());
  if (end == start + 2) return {};
  if (text.substr(end, 1) == "t") ++end;
  return std::string{text.substr(start, end - start)};
}

std::map<std::string, std::string> read_venv_settings(const std::string& text) {
  std::map<std::string, std::string> settings;
  for (const std::string_view line : split_text(text, "\n")) {
    const std::size_t equals = line.find('=');
    if (equals != std::string_view::npos)
      settings[to_lower_case(trim_whitespace(line.substr(0, equals)))] = trim_whitespace(line.substr(equals + 1));
  }
  return settings;
}

std::string normalize_lexically(const std::string& path) {
  std::string normalized = fs::path{path}.lexically_normal();
  if (normalized.size() > 1 && normalized.ends_with('/')) normalized.pop_back();
  return normalized;
}

std::string get_platform_tag(int machine) {
  if (machine == EM_X86_64) return "x86_64-linux-gnu";
  if (machine == EM_AARCH64) return "aarch64-linux-gnu";
  return machine == EM_PPC64 ? "powerpc64le-linux-gnu" : "";
}

}  // namespace

std::string normalize_distribution_name(std::string_view name) {
  std::string normalized;
  for (const char character : to_lower_case(name)) {
    const bool is_separator = character == '-' || character == '_' || character == '.';
    if (!is_separator || !normalized.ends_with('-')) normalized += is_separator ? '-' : character;
  }
  return normalized;
}

bool is_python_name(std::string_view path) {
  const std::string_view name = get_file_name(path);
  return name.starts_with("python") && name.find_first_not_of("0123456789.dmt", 6) == std::string_view::npos;
}

bool is_library_name(std::string_view name) {
  const std::size_t suffix = name.rfind(".so");
  return suffix != std::string_view::npos &&
         name.find_first_not_of(".0123456789", suffix + 3) == std::string_view::npos;
}

std::string get_module_stem(const std::string& path) { return path.substr(0, path.find('.', path.rfind('/'))); }

PythonEnvironment::PythonEnvironment(ObjectStore& store, std::string python, Environment environment_variables)
    : interpreter{std::move(python)}, variables{std::move(environment_variables)}, files_{&store.files} {
  const auto get_variable = [this](const char* name) { return find_env_variable(variables, name).value_or(""); };
  const ObjectFile& executable = store.open_object(interpreter);
  if (executable.elf) platform = get_platform_tag(executable.elf->machine);
  prefix = base_prefix = get_parent_directory(get_parent_directory(files_->get_status(interpreter).path));

  std::optional<std::string> venv_text =
      files_->read_text_file(join_path(get_parent_directory(interpreter), "pyvenv.cfg"));
  if (!venv_text)
    venv_text =
        files_->read_text_file(join_path(get_parent_directory(get_parent_directory(interpreter)), "pyvenv.cfg"));
  std::map<std::string, std::string> venv = read_venv_settings(venv_text.value_or(""));
  is_virtual = venv_text.has_value();
  is_created_by_uv = venv.contains("uv");
  if (venv_text) prefix = get_parent_directory(get_parent_directory(interpreter));
  if (!venv["home"].empty()) base_prefix = get_parent_directory(normalize_lexically(venv["home"]));
  if (const std::string home = get_variable("PYTHONHOME"); !home.empty()) base_prefix = home.substr(0, home.find(':'));
  if (!venv_text) prefix = base_prefix;

  std::vector<std::string> hints{std::string{get_file_name(files_->get_status(interpreter).path)}};
  for (const std::string_view needed : executable.elf ? executable.elf->needed : std::vector<std::string_view>{}) {
    if (needed.starts_with("libpython")) hints.emplace_back(needed);
  }
  hints.insert(hints.end(), {venv["version"], venv["version_info"]});
  for (const std::string& site : files_->expand_glob(prefix + "/lib/python*/site-packages")) {
    hints.emplace_back(get_file_name(files_->get_status(get_parent_directory(site)).path));
  }
  for (const std::string& hint : hints) {
    if (version.empty()) version = parse_python_version(hint);
  }

  const std::string python_path = get_variable("PYTHONPATH");
  for (const std::string_view entry : split_text(python_path, ":"))
    path.push_back(normalize_lexically(files_->make_absolute(entry)));
  const std::string site_packages = fmt::format("python{}/site-packages", version);
  const auto add_prefix_sites = [&](const std::string& root) {
    // Debian uses dist-packages. Debian and Red Hat install pip's packages under /usr/local.
    for (const std::string& directory :
         {fmt::format("local/lib/python{}/dist-packages", version), std::string{"lib/python3/dist-packages"},
          "local/lib64/" + site_packages, "local/lib/" + site_packages, "lib/" + site_packages,
          "lib64/" + site_packages}) {
      const bool belongs_to_other_python =
          directory.starts_with("local/") && directory.ends_with("site-packages") &&
          !files_->get_status(join_path(root, "lib64/python" + version)).is_directory();
      if (!belongs_to_other_python) add_site_directory(join_path(root, directory));
    }
  };
  if (venv_text) add_prefix_sites(prefix);
  if (venv_text && to_lower_case(venv["include-system-site-packages"]) == "false") return;
  if (get_variable("PYTHONNOUSERSITE").empty() && !(get_variable("PYTHONUSERBASE") + get_variable("HOME")).empty()) {
    const std::string base =
        get_variable("PYTHONUSERBASE").empty() ? get_variable("HOME") + "/.local" : get_variable("PYTHONUSERBASE");
    const std::size_t first = path.size();
    add_site_directory(join_path(base, "lib/" + site_packages));
    if (path.size() > first) user_site = path[first];
  }
  add_prefix_sites(base_prefix);
}

void PythonEnvironment::add_site_directory(const std::string& directory) {
  const FileStatus& found = files_->get_status(directory);
  const auto is_same_directory = [&](const std::string& other) { return files_->get_status(other).path == found.path; };
  if ((found.error != 0 && found.error != EACCES) || std::ranges::any_of(sites_, is_same_directory)) return;
  sites_.push_back(normalize_lexically(directory));
  path.push_back(sites_.back());
  for (const DirectoryEntry& entry : files_->list_directory(directory).entries) {
    if (!entry.name.ends_with(".pth")) continue;
    for (const std::string& line :
         split_nonempty_lines(files_->read_text_file(join_path(directory, entry.name)).value_or(""))) {
      const std::string added = normalize_lexically(line.starts_with('/') ? line : join_path(directory, line));
      if (files_->get_status(added).is_directory()) path.push_back(added);
    }
  }
}

std::optional<std::string> PythonEnvironment::find_extension_module(const std::string& stem) const {
  std::string digits = version;
  std::erase(digits, '.');
  const std::string name{get_file_name(stem)};
  const std::string tagged = fmt::format("{}.cpython-{}", name, digits);
  const std::vector<DirectoryEntry>& entries = files_->list_directory(get_parent_directory(stem)).entries;
  for (auto entry = std::ranges::lower_bound(entries, tagged, {}, &DirectoryEntry::name);
       entry != entries.end() && entry->name.starts_with(tagged); ++entry) {
    const std::string_view rest = std::string_view{entry->name}.substr(tagged.size());
    if (rest.ends_with(platform + ".so") && (rest.starts_with('-') || rest.starts_with("m-")))
      return stem + entry->name.substr(name.size());
  }
  for (const char* suffix : {".abi3.so", ".so"}) {
    if (std::ranges::binary_search(entries, name + suffix, {}, &DirectoryEntry::name)) return stem + suffix;
  }
  return std::nullopt;
}

std::optional<std::string> PythonEnvironment::find_standard_extension(const std::string& name) const {
  const auto find_in_directory = [&](const char* lib) {
    return find_extension_module(join_path(base_prefix, fmt::format("{}/python{}/lib-dynload/{}", lib, version, name)));
  };
  return find_in_directory("lib") ? find_in_directory("lib") : find_in_directory("lib64");
}

std::optional<std::string> PythonEnvironment::find_importable_path(const std::string& directory,
                                                                   const std::string& name) const {
  std::string stem = join_path(directory, name);
  if (files_->get_status(stem).is_directory() && files_->get_status(stem + "/__init__.py").error != ENOENT) return stem;
  return find_extension_module(stem);
}

std::optional<PythonPackage> PythonEnvironment::find_package(const std::string& name) const {
  PythonPackage portions{name, {}};
  for (const std::string& directory : path) {
    if (const std::optional<std::string> found = find_importable_path(directory, name))
      return PythonPackage{name, {*found}};
    if (files_->get_status(join_path(directory, name)).is_directory())
      portions.paths.push_back(join_path(directory, name));
  }
  return portions.paths.empty() ? std::nullopt : std::optional{portions};
}

std::vector<PythonPackage> PythonEnvironment::list_packages() const {
  std::set<std::string> names;
  for (const std::string& directory : path) {
    const std::vector<DirectoryEntry>& entries = files_->list_directory(directory).entries;
    // A project directory on PYTHONPATH may contain data sets with millions of files, so namespace packages are ignored
    // there.
    const bool has_distributions =
        std::ranges::count(sites_, directory) != 0 ||
        std::ranges::any_of(entries, [](const auto& candidate) { return candidate.name.ends_with(".dist-info"); });
    for (const DirectoryEntry& entry : entries) {
      const std::string name = entry.name.ends_with(".so") ? entry.name.substr(0, entry.name.find('.')) : entry.name;
      if (is_identifier(name) && name != "__pycache__" && (has_distributions || find_importable_path(directory, name)))
        names.insert(name);
    }
  }
  std::vector<PythonPackage> found;
  for (const std::string& name : names) {
    if (std::optional<PythonPackage> package = find_package(name)) found.push_back(std::move(*package));
  }
  return found;
}

const PackageFiles& PythonEnvironment::list_package_files(const PythonPackage& package) const {
  const auto [position, is_new] = files_by_package_paths_.try_emplace(package.paths);
  PackageFiles& found = position->second;
  if (!is_new) return found;
  if (package.paths.front().ends_with(".so")) return found = {.libraries = package.paths};
  std::vector<std::string> directories = package.paths;
  std::set<std::string> visited;
  for (std::size_t next = 0, level_end = 0; next < directories.size(); ++next) {
    if (next == level_end) {
      files_->read_directories(std::span{directories}.subspan(next));
      level_end = directories.size();
    }
    const std::string directory = directories[next];
    if (!visited.insert(files_->get_status(directory).path).second) continue;
    const DirectoryListing& listing = files_->list_directory(directory);
    if (listing.error != 0) found.unreadable_directories.push_back(directory);
    for (const DirectoryEntry& entry : listing.entries) {
      if (!entry.is_directory && is_library_name(entry.name)) {
        found.libraries.push_back(join_path(directory, entry.name));
      } else if (entry.is_directory && is_identifier(entry.name) && entry.name != "__pycache__" &&
                 entry.name != "include") {
        directories.push_back(join_path(directory, entry.name));
      }
    }
  }
  return found;
}

std::vector<std::string> PythonEnvironment::expand_glob(std::string_view pattern) const {
  std::vector<std::string> found;
  for (const std::string& directory : path)
    std::ranges::move(files_->expand_glob(join_path(directory, pattern)), std::back_inserter(found));
  return found;
}

const std::vector<Distribution>& PythonEnvironment::get_distributions() const {
  if (distributions_) return *distributions_;
  distributions_.emplace();
  for (const std::string& directory : path) {
    for (const DirectoryEntry& entry : files_->list_directory(directory).entries) {
      // An interrupted pip leaves its backups, whose names start with "~".
      const bool is_metadata =
          entry.name.ends_with(".dist-info") || entry.name.ends_with(".egg-info") || entry.name == "EGG-INFO";
      if (is_metadata && !entry.name.starts_with('~'))
        distributions_->push_back(read_distribution(*files_, join_path(directory, entry.name)));
    }
  }
  for (const Distribution& distribution : *distributions_) {
    for (const auto& [library, record] : distribution.libraries) owners_.emplace(library, &distribution);
  }
  return *distributions_;
}

const Distribution* PythonEnvironment::find_distribution(std::string_view name) const {
  // An uninstall leaves the directory if it has a file that RECORD did not list.
  const auto is_uninstalled = [this](const std::string& directory) {
    return directory.ends_with(".dist-info") && files_->get_status(directory + "/METADATA").error == ENOENT &&
           files_->get_status(directory + "/RECORD").error == ENOENT;
  };
  const Distribution* found = nullptr;
  for (const Distribution& package : get_distributions()) {
    // An upgrade can leave the previous version's metadata in the same directory.
    if (package.name == name && !is_uninstalled(package.metadata_path) &&
        (found == nullptr || (found->site == package.site && found->installed_at < package.installed_at)))
      found = &package;
  }
  return found;
}

std::vector<const Distribution*> PythonEnvironment::find_owners(const std::string& library) const {
  std::vector<const Distribution*> owners;
  if (get_distributions().empty()) return owners;
  for (auto [entry, end] = owners_.equal_range(normalize_lexically(library)); entry != end; ++entry)
    owners.push_back(entry->second);
  return owners;
}

const Distribution* PythonEnvironment::find_owner(const std::string& library) const {
  const std::vector<const Distribution*> owners = find_owners(library);
  const std::string size = fmt::format(",{}", files_->get_status(library).stat.st_size);
  // Two builds of a small module often have the same size. In that case the later installation owns the file.
  const auto get_ownership_priority = [&](const Distribution* owner) {
    const bool has_size = owner->libraries.at(normalize_lexically(library)).ends_with(size);
    return std::pair{has_size, owner->installed_at};
  };
  return owners.empty() ? nullptr : std::ranges::max(owners, {}, get_ownership_priority);
}

std::vector<const Distribution*> PythonEnvironment::find_conflicting_cuda_builds(const Distribution& package) const {
  if (!package.has_cuda_suffix()) return {};
  for (const auto& [library, record] : package.libraries) {
    std::vector<const Distribution*> owners = find_owners(library);
    if (std::ranges::count(owners, package.name, &Distribution::name) < std::ssize(owners)) return owners;
  }
  return {};
}

const Distribution* PythonEnvironment::find_missing_file_owner(std::string_view soname) const {
  for (const Distribution& package : get_distributions()) {
    for (const auto& [library, record] : package.libraries) {
      if ((get_file_name(library) == soname || library == soname) && !files_->get_status(library).is_file())
        return &package;
    }
  }
  return nullptr;
}

std::vector<std::string> PythonEnvironment::find_deleted_libraries(const std::string& path_prefix) const {
  std::vector<std::string> deleted;
  if (get_distributions().empty()) return deleted;
  for (auto entry = owners_.lower_bound(path_prefix); entry != owners_.end() && entry->first.starts_with(path_prefix);
       entry = owners_.upper_bound(entry->first)) {
    const std::string& library = entry->first;
    const std::vector<DirectoryEntry>& present = files_->list_directory(get_parent_directory(library)).entries;
    if (!std::ranges::binary_search(present, get_file_name(library), {}, &DirectoryEntry::name) &&
        files_->get_status(library).error == ENOENT) {
      deleted.push_back(library);
    }
  }
  return deleted;
}

bool PythonEnvironment::has_standard_library(const std::string& root) const {
  std::string digits = version;
  std::erase(digits, '.');
  const std::string path_prefix = files_->make_absolute(root) + "/lib*/python";
  return version.empty() || !expand_glob("encodings").empty() ||
         !files_->expand_glob(path_prefix + version + "/encodings").empty() ||
         !files_->expand_glob(path_prefix + digits + ".zip").empty();
}

}  // namespace gpucheck
