#include "linkage/load_findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>

#include "base/files.hpp"
#include "base/text.hpp"
#include "linkage/cuda_versions.hpp"
#include "linkage/install_advice.hpp"
#include "linkage/mpi_library.hpp"

namespace gpucheck {
namespace {

using Kind = LoadProblem::Kind;

constexpr std::size_t max_skip_evidence_lines = 4;
constexpr std::size_t long_symbol_length = 60;  // Only one symbol is listed if any is longer.

std::string normalize_display_path(const std::string& path) {
  return contains(path, "/../") ? fs::path{path}.lexically_normal().string() : path;
}

bool provides_all_symbols(const ElfObject& library, const std::vector<SymbolName>& required_symbols) {
  return std::ranges::all_of(required_symbols, [&library](const SymbolName& symbol) {
    return symbol.name.empty() ? std::ranges::count(library.versions, symbol.version) != 0
                               : library.defines_symbol(symbol);
  });
}

/// An unversioned symbol does not identify its library, so this infers it from other copies or from the symbol name.
std::optional<ResolvedLibrary> find_faulty_library(const LoadProblem& problem, ObjectStore& store,
                                                   const LibraryIndex& copies) {
  if (problem.selected || problem.kind != Kind::symbol) return problem.selected;
  const SymbolName& symbol = problem.unresolved_symbols.front();
  for (const ResolvedLibrary& dependency : problem.dependencies) {
    for (const std::string& copy : copies.find_copies(get_file_name(dependency.name))) {
      if (store.open_object(copy).elf->defines_symbol(symbol)) return dependency;
    }
  }
  constexpr std::pair<const char*, const char*> providers_by_symbol_pattern[]{
      {"ompi_*", "libmpi*"},
      {"*MPI_*", "libmpi*"},
      {"MPI[RX]_*", "libmpi*"},
      {"nccl*", "libnccl.so*"},
      {"cudnn*", "libcudnn.so*"},
      {"cu[A-Z]*", "libcuda.so*"},
      {"_Z*3c10*", "libc10.so"},
      {"_Z*2at*", "libtorch_cpu.so"},
      {"_Z*5torch*", "libtorch_cpu.so"},
      {"_Z*10tensorflow*", "libtensorflow_framework.so*"},
      {"_Z*3tsl*", "libtensorflow_framework.so*"}};
  for (const auto& [symbols, library] : providers_by_symbol_pattern) {
    for (const ResolvedLibrary& dependency : problem.dependencies) {
      if (matches_glob(symbols, symbol.name) && matches_glob(library, get_file_name(dependency.name)))
        return dependency;
    }
  }
  return std::nullopt;
}

/// Returns the name of the framework that `library` belongs to, or an empty string.
std::string_view get_library_framework(const ResolvedLibrary& library) {
  const std::string_view name = get_file_name(library.name);
  if (name.starts_with("libc10") || name.starts_with("libtorch")) return "PyTorch";
  return name.starts_with("libtensorflow") ? "TensorFlow" : "";
}

std::string make_cause_key(const LoadProblem& problem, const std::optional<ResolvedLibrary>& faulty_library,
                           const PythonEnvironment* python) {
  if (problem.kind == Kind::missing) return problem.library;
  if (!faulty_library) return problem.requester.file->path;
  // Each package that mismatches a framework is a separate cause; an outdated library is one cause for all dependents.
  if (problem.kind != Kind::symbol || get_library_framework(*faulty_library).empty()) return faulty_library->file->path;
  const Distribution* package = python == nullptr ? nullptr : python->find_owner(problem.requester.path);
  return package == nullptr ? problem.requester.file->path : join_path(package->site, package->get_label());
}

std::string format_path_with_owner(const std::string& path, const PythonEnvironment* python) {
  const Distribution* package = python == nullptr ? nullptr : python->find_owner(path);
  return package == nullptr ? normalize_display_path(path)
                            : fmt::format("{} ({})", normalize_display_path(path), package->get_label());
}

std::string format_skip_reason(const ResolvedLibrary& copy) {
  if (copy.file->error == EACCES) {
    return fmt::format("{} cannot be read: permission denied for {}", normalize_display_path(copy.path),
                       copy.file->path);
  }
  if (copy.file->error == 0)
    return fmt::format("{} was skipped: it is 32-bit or for another CPU architecture",
                       normalize_display_path(copy.path));
  if (copy.file->error == ELOOP)
    return fmt::format("{} is a symlink loop, which ends the search of that path list",
                       normalize_display_path(copy.path));
  return fmt::format("{} cannot be opened: {}", normalize_display_path(copy.path),
                     std::generic_category().message(copy.file->error));
}

Finding make_missing_library_finding(const LoadFailure& failure, const LoadProblems& missing,
                                     const LibraryIndex& copies) {
  std::vector<std::string> names;
  std::string primary_library = missing.front().library;
  for (const LoadProblem& problem : missing) {
    if (std::ranges::count(names, problem.library) == 0) names.push_back(problem.library);
    if (problem.library.starts_with("libcudart")) primary_library = problem.library;
  }
  std::stable_partition(names.begin(), names.end(),
                        [&primary_library](const std::string& name) { return name == primary_library; });
  const LoadProblem& primary_problem = *std::ranges::find(missing, primary_library, &LoadProblem::library);
  const bool is_permission_denied = std::ranges::any_of(
      primary_problem.skipped_candidates, [](const ResolvedLibrary& copy) { return copy.file->error == EACCES; });
  Finding finding{.check = "libraries.missing",
                  .cause = is_driver_library(primary_library) ? Cause::driver : Cause::library_missing,
                  .summary = fmt::format("{} cannot be {}", format_list(names, 2),
                                         is_permission_denied ? "found or read" : "found")};
  finding.evidence.push_back(fmt::format(
      "{} needs {}", format_path_with_owner(primary_problem.requester.path, failure.python), format_list(names, 8)));
  for (const ResolvedLibrary& copy : primary_problem.skipped_candidates) {
    if (finding.evidence.size() < max_skip_evidence_lines) finding.evidence.push_back(format_skip_reason(copy));
  }
  if (const std::vector<std::string> found = copies.find_copies(get_file_name(primary_library)); !found.empty()) {
    finding.evidence.push_back(
        fmt::format("a copy exists outside the loader's search path: {}", format_list(found, 2)));
  } else if (const std::vector<std::string> other_version_paths = copies.find_other_versions(primary_library);
             !other_version_paths.empty()) {
    const int cuda_version = get_soname_cuda_version(primary_library);
    finding.evidence.push_back(fmt::format(
        "{}only other versions are installed: {}",
        cuda_version == 0 ? "" : fmt::format("it was built for CUDA {}, and ", format_cuda_release(cuda_version)),
        format_list(other_version_paths)));
  }
  return finding;
}

/// If the requester's wheel overwrote a build for another CUDA version, updates `finding` and returns that wheel.
const Distribution* attribute_to_conflicting_wheels(const LoadProblem& missing, const PythonEnvironment* python,
                                                    Finding& finding) {
  const Distribution* package = python == nullptr ? nullptr : python->find_owner(missing.requester.path);
  if (package == nullptr || find_toolkit_library(missing.library) == nullptr) return nullptr;
  std::vector<std::string> names;
  for (const Distribution* conflicting_package : python->find_conflicting_cuda_builds(*package))
    names.push_back(conflicting_package->name);
  if (names.empty()) return nullptr;
  finding.cause = Cause::library_mismatch;
  finding.summary = fmt::format("{} have overwritten each other, and {}", format_list(names), finding.summary);
  return package;
}

/// The C++ ABI of GCC 5 renamed std::string, so the same function has two mangled names.
std::optional<std::string> find_cxx_abi_mismatch(const LoadProblem& problem) {
  const auto uses_new_abi = [](std::string_view name) { return contains(name, "__cxx11"); };
  const auto uses_old_abi = [](std::string_view name) { return contains(demangle_symbol(name), "std::string"); };
  for (const ResolvedLibrary& dependency : problem.dependencies) {
    if (get_file_name(dependency.name) != "libc10.so") continue;
    const bool torch_uses_new_abi = std::ranges::any_of(dependency.file->elf->get_imported_symbols(), uses_new_abi,
                                                        [](const auto& element) { return element.symbol.name; });
    if (std::ranges::any_of(problem.unresolved_symbols, torch_uses_new_abi ? +uses_old_abi : +uses_new_abi,
                            &SymbolName::name)) {
      return fmt::format("it was compiled with _GLIBCXX_USE_CXX11_ABI={:d}, and this PyTorch with {:d}",
                         !torch_uses_new_abi, torch_uses_new_abi);
    }
  }
  return std::nullopt;
}

Finding make_library_mismatch_finding(const LoadFailure& failure, const LoadProblem& problem,
                                      const std::optional<ResolvedLibrary>& faulty_library, ObjectStore& store,
                                      const LibraryIndex& copies) {
  std::vector<std::string> names;
  for (const SymbolName& symbol : problem.unresolved_symbols) {
    names.push_back(symbol.name.empty() ? std::string{symbol.version} : demangle_symbol(symbol.name));
  }
  const std::string_view requester_name = get_file_name(problem.requester.path);
  Finding finding{.check = "libraries.mismatch", .cause = Cause::library_mismatch};
  finding.evidence.push_back(fmt::format(
      "{} needs {} {}", format_path_with_owner(problem.requester.path, failure.python),
      problem.kind == Kind::version ? "version" : "the symbol",
      format_list(names, std::ranges::max(names, {}, &std::string::size).size() > long_symbol_length ? 1 : 3)));
  if (!faulty_library) {
    finding.summary =
        fmt::format("no library defines {} that {} needs", format_count(std::ssize(names), "symbol"), requester_name);
    return finding;
  }

  const std::string_view soname = get_file_name(faulty_library->name);
  const std::optional<MpiLibrary> mpi = identify_mpi(*faulty_library->file->elf);
  if (const std::string_view framework = get_library_framework(*faulty_library); !framework.empty()) {
    finding.summary = fmt::format("{} was built for another {}", requester_name, framework);
    if (std::optional<std::string> difference = find_cxx_abi_mismatch(problem)) {
      finding.summary = fmt::format("{} was built for another C++ ABI than this PyTorch", requester_name);
      finding.evidence.push_back(std::move(*difference));
    }
  } else if (mpi) {
    finding.summary =
        fmt::format("{} was built for another MPI than the {} that it loads", requester_name, mpi->get_label());
  } else {
    finding.summary = fmt::format("the {} that {} loads is too old or an incompatible build", soname, requester_name);
  }
  const std::string target = faulty_library->file->path == normalize_display_path(faulty_library->path)
                                 ? ""
                                 : fmt::format(", which is {},", faulty_library->file->path);
  const bool shows_search_rule =
      get_library_framework(*faulty_library).empty() || faulty_library->rule != SearchRule::rpath;
  finding.evidence.push_back(fmt::format("{}{} lacks it{}",
                                         format_path_with_owner(faulty_library->path, failure.python), target,
                                         shows_search_rule ? "; " + format_selection_reason(*faulty_library) : ""));
  if (failure.python != nullptr && failure.python->find_owners(faulty_library->path).size() > 1) {
    std::vector<std::string> owners;
    for (const Distribution* owner : failure.python->find_owners(faulty_library->path))
      owners.push_back(owner->get_label());
    finding.evidence.push_back(fmt::format("{} install that same file", format_list(owners)));
  }
  for (const std::string& copy : copies.find_copies(soname)) {
    if (&store.open_object(copy) == faulty_library->file ||
        !provides_all_symbols(*store.open_object(copy).elf, problem.unresolved_symbols))
      continue;
    finding.evidence.push_back(fmt::format("{} provides it", format_path_with_owner(copy, failure.python)));
    break;
  }
  return finding;
}

Finding make_corrupt_library_finding(const LoadFailure& failure, const LoadProblem& problem) {
  const ResolvedLibrary& file = *problem.selected;
  const bool is_incompatible = problem.kind == Kind::incompatible;
  Finding finding{.check = is_incompatible ? CheckId{"libraries.mismatch"} : CheckId{"libraries.damaged"},
                  .cause = is_incompatible ? Cause::library_mismatch : Cause::library_missing,
                  .summary = fmt::format("{} {}", get_file_name(file.path), problem.invalid_reason),
                  .evidence = {fmt::format("the file is {}", format_path_with_owner(file.path, failure.python))}};
  if (file.rule != SearchRule::explicit_path) {
    finding.evidence.push_back(
        fmt::format("{} needs it; {}", normalize_display_path(problem.requester.path), format_selection_reason(file)));
  }
  return finding;
}

/// Returns whether pip installed the faulty or missing library. Reinstalling it is preferred to using another copy.
bool is_pip_installed(const LoadProblem& problem, const std::optional<ResolvedLibrary>& faulty_library,
                      const PythonEnvironment* python) {
  if (python == nullptr) return false;
  return (faulty_library ? python->find_owner(faulty_library->path)
                         : python->find_missing_file_owner(problem.library)) != nullptr;
}

/// Removes and returns the problems with the same cause as `problem`: those that `load_fix` also resolves or, if there
/// is no fix and a library is missing, all other missing libraries.
LoadProblems extract_related_problems(LoadProblems& pending_problems, const LoadProblem& problem,
                                      const std::optional<LoadFix>& load_fix) {
  LoadProblems same_cause;
  std::erase_if(pending_problems, [&](const LoadProblem& other) {
    const bool are_both_missing = problem.kind == Kind::missing && other.kind == Kind::missing;
    const bool has_same_cause = other.get_identity() == problem.get_identity() ||
                                (load_fix ? std::ranges::count(load_fix->remaining_problems, other.get_identity(),
                                                               &LoadProblem::get_identity) == 0
                                          : are_both_missing);
    if (has_same_cause) same_cause.push_back(other);
    return has_same_cause;
  });
  return same_cause;
}

}  // namespace

std::string format_selection_reason(const ResolvedLibrary& library) {
  switch (library.rule) {
    case SearchRule::preload:
      return "it is preloaded (LD_PRELOAD or /etc/ld.so.preload)";
    case SearchRule::rpath:
      return fmt::format("selected by the RPATH of {}, which takes precedence over LD_LIBRARY_PATH",
                         normalize_display_path(library.source));
    case SearchRule::library_path:
      return library.source.empty() ? "selected by an empty LD_LIBRARY_PATH entry, which means the working directory"
                                    : "selected by the LD_LIBRARY_PATH entry " + library.source;
    case SearchRule::runpath:
      return fmt::format("selected by the RUNPATH of {}", normalize_display_path(library.source));
    case SearchRule::cache:
      return "selected by /etc/ld.so.cache";
    case SearchRule::system_directory:
      return "it is in a default system directory";
    case SearchRule::explicit_path:
      break;
  }
  return "it was opened by its path";
}

const LibraryIndex& LoadFindingCollector::get_library_index(const LoadFailure& failure) {
  const std::string key = failure.python == nullptr
                              ? get_parent_directory(store_->files.get_status(failure.program).path)
                              : failure.program;
  return copies_.try_emplace(key, *store_, settings_->variables, failure.program, failure.python).first->second;
}

bool LoadFindingCollector::has_finding_for(const std::string& path) const {
  return entry_index_by_cause_.contains(store_->open_object(path).path);
}

void LoadFindingCollector::add_failure(const LoadFailure& failure) {
  for (LoadProblems pending_problems = failure.problems; !pending_problems.empty();) {
    const LibraryIndex& copies = get_library_index(failure);
    const LoadProblem problem = pending_problems.front();
    const std::optional<ResolvedLibrary> faulty_library = find_faulty_library(problem, *store_, copies);
    const bool is_plugin_symbol = failure.may_be_plugin && problem.kind == Kind::symbol && !faulty_library;
    const Severity severity = is_plugin_symbol ? Severity::note : failure.severity;
    const std::string key = make_cause_key(problem, faulty_library, failure.python);
    if (const auto existing_entry = entry_index_by_cause_.find(key);
        existing_entry != entry_index_by_cause_.end() &&
        entries_[existing_entry->second].finding.severity >= severity) {
      std::vector<std::string>& subjects = entries_[existing_entry->second].subjects;
      if (subjects.back() != failure.subject) subjects.push_back(failure.subject);
      pending_problems.erase(pending_problems.begin());
      continue;
    }

    std::optional<LoadFix> load_fix;
    if (severity != Severity::note) {
      const LibraryIndex* replacements = is_pip_installed(problem, faulty_library, failure.python) ? nullptr : &copies;
      load_fix = find_load_fix(problem, faulty_library, pending_problems, failure.simulate_load, *settings_,
                               replacements, failure.python);
    }
    const LoadProblems same_cause = extract_related_problems(pending_problems, problem, load_fix);

    Finding finding;
    if (problem.kind == Kind::missing) {
      finding = make_missing_library_finding(failure, same_cause, copies);
      if (const Distribution* wheel = load_fix || severity == Severity::note
                                          ? nullptr
                                          : attribute_to_conflicting_wheels(problem, failure.python, finding))
        reported_packages_.insert(wheel->get_label());
      finding.fix = load_fix ? load_fix->command : format_missing_library_advice(same_cause, copies, failure.python);
    } else if (problem.unresolved_symbols.empty()) {
      finding = make_corrupt_library_finding(failure, problem);
      finding.fix = load_fix ? load_fix->command : format_corrupt_file_advice(faulty_library->path, failure.python);
    } else {
      finding = make_library_mismatch_finding(failure, problem, faulty_library, *store_, copies);
      finding.fix = load_fix ? load_fix->command : format_mismatch_advice(problem, faulty_library, failure.python);
    }
    if (!load_fix && !failure.advice.empty()) finding.fix = failure.advice;
    finding.check = failure.check.value_or(finding.check);
    finding.severity = severity;
    if (severity == Severity::note) {
      finding.check = "libraries.optional";
      finding.fix.clear();
    }
    finding.summary = fmt::format("{} {}: {}", failure.subject,
                                  is_plugin_symbol ? "loads only as a plugin" : failure.outcome, finding.summary);

    const auto [position, is_new] = entry_index_by_cause_.try_emplace(key, entries_.size());
    if (is_new) entries_.emplace_back();
    entries_[position->second].finding = std::move(finding);
    std::vector<std::string>& subjects = entries_[position->second].subjects;
    subjects.insert(subjects.begin(), failure.subject);
    for (const LoadProblem& other : same_cause)
      entry_index_by_cause_.try_emplace(
          make_cause_key(other, find_faulty_library(other, *store_, copies), failure.python), position->second);
  }
}

Findings LoadFindingCollector::get_findings() const {
  Findings all_findings;
  for (const auto& [finding, subjects] : entries_) {
    all_findings.push_back(finding);
    if (subjects.size() > 1)
      all_findings.back().evidence.push_back("it also affects " + format_list({subjects.begin() + 1, subjects.end()}));
  }
  return all_findings;
}

}  // namespace gpucheck
