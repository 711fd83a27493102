#include "linkage/loader_model.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "base/text.hpp"

namespace gpucheck {
namespace {

bool is_driver_symbol(std::string_view name) {
  return std::ranges::any_of(std::array{"cu[A-Z]*", "cuvid*", "cudbg*", "nvml*", "Nv*"},
                             [name](const char* pattern) { return matches_glob(pattern, name); });
}

/// Such a program runs in secure-execution mode, which ignores the loader's environment variables.
bool is_setuid_or_setgid(const struct stat& file) {
  return ((file.st_mode & S_ISUID) != 0 && file.st_uid != ::getuid()) ||
         ((file.st_mode & S_ISGID) != 0 && file.st_gid != ::getgid());
}

std::string get_invalid_library_reason(const ObjectFile& file) {
  if (!file.elf) return file.invalid_reason;
  if (file.elf->is_executable) return "is an executable, not a library";
  return file.elf->is_dynamic ? "" : "is not a shared library";
}

}  // namespace

bool is_driver_library(std::string_view soname) {
  return starts_with_any(soname,
                         {"libcuda.so.1", "libnvidia-", "libnvcuvid.so.1", "libnvoptix.so.1", "libcudadebugger.so.1"});
}

std::string LoadProblem::get_identity() const {
  const bool is_about_requester = kind == Kind::version || kind == Kind::symbol;
  return fmt::format("{} {} {}", static_cast<int>(kind), library, is_about_requester ? requester.file->path : "");
}

LoaderModel::LoaderModel(ObjectStore& store, const LoaderSettings& settings, const std::string& program)
    : store_{&store}, driver_is_injected_{settings.driver_is_injected} {
  add_object({.name = program, .path = program, .file = &store.open_object(program)}, -1);
  if (!get_elf(0).is_dynamic || (get_elf(0).is_executable && get_elf(0).interpreter.empty())) return;

  const std::string loader{get_elf(0).interpreter.empty() ? get_standard_loader_path(get_elf(0).machine)
                                                          : get_elf(0).interpreter};
  const ResolvedLibrary interpreter{.name = loader, .path = loader, .file = &store.open_object(loader)};
  if (!interpreter.file->elf) {
    const bool is_missing = interpreter.file->error != 0;
    startup_problems_.push_back({.kind = is_missing ? LoadProblem::Kind::missing : LoadProblem::Kind::corrupt,
                                 .library = loader,
                                 .requester = objects_[0],
                                 .selected = is_missing ? std::nullopt : std::optional{interpreter},
                                 .invalid_reason = interpreter.file->invalid_reason});
    return;
  }
  configuration_ = &store.get_loader_configuration(loader);
  add_object(interpreter, -1);

  std::string preload;
  if (!is_setuid_or_setgid(store.files.get_status(program).stat)) {
    library_path_ = find_env_variable(settings.variables, "LD_LIBRARY_PATH").value_or("");
    preload = find_env_variable(settings.variables, "LD_PRELOAD").value_or("");
  }
  std::vector<std::string_view> preloads = split_text(preload, " :");
  preloads.insert(preloads.end(), configuration_->preloads.begin(), configuration_->preloads.end());
  std::vector<int> group{0};
  for (const std::string_view name : preloads) {
    if (name.empty()) continue;
    LoadProblems preload_problems;
    const int next = static_cast<int>(objects_.size());
    const std::optional<int> index = map_library(name, 0, preload_problems);
    if (!preload_problems.empty()) ignored_preloads_.emplace_back(name);
    if (index != next) continue;
    objects_[next].rule = SearchRule::preload;
    objects_[next].source = name;
    group.push_back(next);
  }
  global_scope_ = map_dependencies(std::move(group), 0, startup_problems_);
  link_objects(global_scope_, 0, startup_problems_);
}

const LoaderModel::LoadedObject* LoaderModel::find_object(std::string_view name) const {
  const auto found = index_by_name_.find(name);
  return found == index_by_name_.end() ? nullptr : &objects_[found->second];
}

const LoaderModel::LoadedObject* LoaderModel::find_matching_object(const std::string& pattern) const {
  const auto found = std::ranges::find_if(objects_, [&pattern](const LoadedObject& object) {
    return matches_glob(pattern, get_file_name(object.name)) || matches_glob(pattern, object.file->elf->soname);
  });
  return found == objects_.end() ? nullptr : &*found;
}

std::string LoaderModel::get_origin(int index) const {
  // The kernel resolves symlinks to an executable. A library's origin is the directory in which it was found.
  const bool was_executed = index == 0 && !get_elf(0).interpreter.empty();
  return get_parent_directory(was_executed ? objects_[0].file->path
                                           : store_->files.make_absolute(objects_[index].path));
}

std::optional<ResolvedLibrary> LoaderModel::search_library(const std::string& name, int requester,
                                                           std::vector<ResolvedLibrary>& skipped_candidates) const {
  std::optional<ResolvedLibrary> found;
  // Returns true if the search of the current path list ends: on a match, or on an error other than ENOENT or EACCES.
  const auto try_path = [&](const std::string& path, SearchRule rule, std::string_view source) {
    const ObjectFile& file = store_->open_object(path);
    if (file.error == ENOENT) return false;
    ResolvedLibrary library{name, path, &file, rule, std::string{source}};
    if (file.error == 0 && (!file.elf || file.elf->machine == get_elf(0).machine)) {
      found = std::move(library);
      return true;
    }
    skipped_candidates.push_back(std::move(library));
    return file.error != 0 && file.error != EACCES;
  };
  const auto try_directory = [&](const std::string& directory, SearchRule rule, std::string_view source) {
    if (store_->files.get_status(directory).error == EACCES) return try_path(join_path(directory, name), rule, source);
    for (const std::string& variant : configuration_->get_hwcap_directories(directory)) {
      if (try_path(join_path(variant, name), rule, source) && (found || variant == directory)) return true;
    }
    return false;
  };
  const auto try_path_list = [&](std::string_view list, SearchRule rule, int owner) {
    const bool is_variable = rule == SearchRule::library_path;
    for (const std::string_view entry : split_text(list, is_variable ? ":;" : ":")) {
      const std::string directory =
          contains(entry, "$") ? configuration_->expand_tokens(entry, get_origin(owner)) : std::string{entry};
      if (try_directory(directory, rule, is_variable ? entry : objects_[owner].path)) break;
    }
    return found.has_value();
  };

  if (contains(name, "/")) {
    try_path(name, SearchRule::explicit_path, "");
    return found;
  }
  const ElfObject& requester_elf = get_elf(requester);
  // Every chain of parent objects ends at the program, even if it began with dlopen.
  for (int owner = requester; !requester_elf.runpath; owner = std::max(objects_[owner].parent, 0)) {
    if (try_path_list(get_elf(owner).rpath.value_or(""), SearchRule::rpath, owner)) return found;
    if (owner == 0) break;
  }
  if (try_path_list(library_path_, SearchRule::library_path, 0)) return found;
  if (try_path_list(requester_elf.runpath.value_or(""), SearchRule::runpath, requester)) return found;

  const std::vector<std::string>& system_directories = configuration_->system_directories;
  if (const std::optional<std::string> cached = configuration_->find_cached_path(name)) {
    const auto contains_cached_path = [&cached](const std::string& directory) {
      return cached->starts_with(directory + "/");
    };
    if (!requester_elf.skips_system_directories || std::ranges::none_of(system_directories, contains_cached_path)) {
      try_path(*cached, SearchRule::cache, "");
    }
  }
  for (const std::string& directory : system_directories) {
    if (found || requester_elf.skips_system_directories ||
        try_directory(directory, SearchRule::system_directory, directory))
      break;
  }
  return found;
}

void LoaderModel::add_name(std::string_view name, int index) {
  if (!name.empty() && index_by_name_.emplace(name, index).second) names_in_order_.emplace_back(name);
}

int LoaderModel::add_object(const ResolvedLibrary& library, int parent) {
  const auto [position, is_new] = index_by_file_.try_emplace(library.file, static_cast<int>(objects_.size()));
  if (is_new) objects_.push_back({library, parent, {}});
  add_name(library.name, position->second);
  add_name(library.file->elf->soname, position->second);
  return position->second;
}

std::optional<int> LoaderModel::map_library(std::string_view name, int requester, LoadProblems& problems) {
  const std::string library =
      contains(name, "$") ? configuration_->expand_tokens(name, get_origin(requester)) : std::string{name};
  if (const auto loaded = index_by_name_.find(library); loaded != index_by_name_.end()) return loaded->second;

  std::vector<ResolvedLibrary> skipped_candidates;
  std::optional<ResolvedLibrary> selected = search_library(library, requester, skipped_candidates);
  std::string invalid_reason = selected ? get_invalid_library_reason(*selected->file) : "";
  if (selected && invalid_reason.empty()) return add_object(*selected, requester);

  // An image saved from a running container has empty files at the driver's mount points.
  if (driver_is_injected_ && is_driver_library(library) && (!selected || selected->file->bytes.empty())) {
    if (std::ranges::count(injected_libraries_, library) == 0) injected_libraries_.push_back(library);
    return std::nullopt;
  }
  problems.push_back({.kind = selected ? LoadProblem::Kind::corrupt : LoadProblem::Kind::missing,
                      .library = library,
                      .requester = objects_[requester],
                      .selected = std::move(selected),
                      .invalid_reason = std::move(invalid_reason),
                      .skipped_candidates = std::move(skipped_candidates)});
  return std::nullopt;
}

/// Maps breadth-first, which is also the symbol lookup order.
std::vector<int> LoaderModel::map_dependencies(std::vector<int> group, int first_new_index, LoadProblems& problems) {
  std::set<int> members{group.begin(), group.end()};
  for (std::size_t position = 0; position < group.size(); ++position) {
    const int index = group[position];
    if (index >= first_new_index) {
      for (const std::string_view name : get_elf(index).needed) {
        if (const std::optional<int> needed = map_library(name, index, problems))
          objects_[index].dependency_indices.push_back(*needed);
      }
    }
    for (const int needed : objects_[index].dependency_indices) {
      if (members.insert(needed).second) group.push_back(needed);
    }
  }
  return group;
}

void LoaderModel::check_versions(int index, LoadProblems& problems) const {
  const std::size_t first_problem_index = problems.size();
  for (const VersionRequirement& requirement : get_elf(index).version_requirements) {
    const LoadedObject* library = find_object(requirement.library);
    if (library == nullptr || requirement.is_weak) continue;
    // The loader only warns about a library that defines no versions.
    const std::vector<std::string_view>& defined = library->file->elf->versions;
    if (defined.empty() || std::ranges::count(defined, requirement.version) != 0) continue;
    if (problems.size() == first_problem_index || problems.back().library != requirement.library) {
      problems.push_back({.kind = LoadProblem::Kind::version,
                          .library = std::string{requirement.library},
                          .requester = objects_[index],
                          .selected = *library});
    }
    problems.back().unresolved_symbols.emplace_back("", requirement.version);
  }
}

std::vector<ResolvedLibrary> LoaderModel::get_dependencies(int index) const {
  std::vector<int> order{index};
  std::set<int> seen{index};
  std::vector<ResolvedLibrary> dependencies;
  for (std::size_t position = 0; position < order.size(); ++position) {
    for (const int needed : objects_[order[position]].dependency_indices) {
      if (!seen.insert(needed).second) continue;
      order.push_back(needed);
      dependencies.push_back(objects_[needed]);
    }
  }
  return dependencies;
}

void LoaderModel::bind_symbols(int index, const std::vector<int>& group, LoadProblems& problems) const {
  // The loader fails an assertion if a symbol binds to the library that should define its version, and that library has
  // no symbol version table. Otherwise it does not matter which object in scope defines a symbol.
  const bool may_abort =
      std::ranges::any_of(get_elf(index).version_requirements, [this](const VersionRequirement& required) {
        const LoadedObject* library = find_object(required.library);
        return library != nullptr && !library->file->elf->has_symbol_versions();
      });
  const auto is_in_scope = [&](const ObjectFile* file) {
    const auto found = index_by_file_.find(file);
    return found != index_by_file_.end() && (std::ranges::find(group, found->second) != group.end() ||
                                             std::ranges::find(global_scope_, found->second) != global_scope_.end());
  };
  auto& known_providers = objects_[index].file->symbol_providers;
  if (!may_abort && known_providers && std::ranges::all_of(*known_providers, is_in_scope)) return;

  std::vector<const ObjectFile*> providers;
  bool has_unbound_symbol = false;
  std::map<std::string_view, std::vector<SymbolName>> unresolved_by_library;
  for (const ImportedSymbol& imported : get_elf(index).get_imported_symbols()) {
    const ObjectFile* provider = nullptr;
    const auto defines_symbol = [&](const ObjectFile* file) {
      provider = file;
      return !(imported.is_copy_relocated && file == objects_[index].file) &&
             file->elf->defines_symbol(imported.symbol);
    };
    if (!may_abort && (imported.is_weak || std::ranges::any_of(providers, defines_symbol))) continue;
    const auto get_file = [this](int other) { return objects_[other].file; };
    const bool is_bound = std::ranges::any_of(global_scope_, defines_symbol, get_file) ||
                          (&group != &global_scope_ && std::ranges::any_of(group, defines_symbol, get_file));
    const LoadedObject* version_provider = imported.library.empty() ? nullptr : find_object(imported.library);
    const bool aborts = is_bound && version_provider != nullptr && provider == version_provider->file &&
                        !provider->elf->has_symbol_versions();
    if (is_bound && !may_abort) providers.push_back(provider);
    if ((is_bound || imported.is_weak) && !aborts) continue;
    has_unbound_symbol = true;
    if (!injected_libraries_.empty() && is_driver_symbol(imported.symbol.name)) continue;
    unresolved_by_library[imported.library].push_back(imported.symbol);
  }
  if (!may_abort && !has_unbound_symbol) known_providers = std::move(providers);
  for (auto& [library, unresolved_symbols] : unresolved_by_library) {
    const LoadedObject* selected = find_object(library);
    problems.push_back({.kind = LoadProblem::Kind::symbol,
                        .library = std::string{library},
                        .requester = objects_[index],
                        .selected = selected == nullptr ? std::nullopt : std::optional<ResolvedLibrary>{*selected},
                        .unresolved_symbols = std::move(unresolved_symbols),
                        .dependencies = get_dependencies(index)});
  }
}

/// Each step runs only if the previous one succeeded, so that no secondary errors are reported.
void LoaderModel::link_objects(const std::vector<int>& group, int first_new_index, LoadProblems& problems) const {
  if (!problems.empty()) return;
  for (const int index : group) {
    if (index >= first_new_index) check_versions(index, problems);
  }
  if (!problems.empty()) return;
  for (const int index : group) {
    try {
      if (index >= first_new_index) bind_symbols(index, group, problems);
    } catch (const InvalidElfError& elf_error) {
      const LoadedObject& object = objects_[index];
      problems = {{.kind = LoadProblem::Kind::corrupt,
                   .library = object.name,
                   .requester = objects_[std::max(object.parent, 0)],
                   .selected = object,
                   .invalid_reason = elf_error.what()}};
      return;
    }
  }
}

LoadProblems LoaderModel::open_library(const std::string& name, Scope scope, const ResolvedLibrary* caller) {
  if (configuration_ == nullptr) return startup_problems_;
  const int first_new_index = static_cast<int>(objects_.size());
  const std::size_t previous_name_count = names_in_order_.size();
  LoadProblems problems;
  const std::optional<int> index = map_library(name, caller == nullptr ? 0 : index_by_file_.at(caller->file), problems);
  if (!index) return problems;
  if (*index == first_new_index) objects_[*index].parent = -1;  // It inherits no RPATH from the caller of dlopen.

  const std::vector<int> group = map_dependencies({*index}, first_new_index, problems);
  link_objects(group, first_new_index, problems);
  if (problems.empty()) {
    for (const int member : group) {
      if (scope == Scope::global && std::ranges::count(global_scope_, member) == 0) global_scope_.push_back(member);
    }
    return problems;
  }
  for (; std::ssize(objects_) > first_new_index; objects_.pop_back()) index_by_file_.erase(objects_.back().file);
  for (; names_in_order_.size() > previous_name_count; names_in_order_.pop_back())
    index_by_name_.erase(names_in_order_.back());
  return problems;
}

}  // namespace gpucheck
