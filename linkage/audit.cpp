#include "linkage/audit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>

#include "base/files.hpp"
#include "base/text.hpp"
#include "base/usage_error.hpp"
#include "linkage/auditor.hpp"
#include "linkage/python/frameworks.hpp"
#include "linkage/python/python_audit.hpp"

namespace gpucheck {
namespace {

enum class TargetOrigin { named_by_user, directory_scan, directory_scan_with_siblings, image_scan };

ImportSimulation simulate_native_start(ObjectStore& store, LoaderSettings settings, const std::string& path,
                                       TargetOrigin origin) {
  // An image's ENV is not stored in its files, and a program that uses a scanned library can locate its directory.
  if (std::string& library_path = settings.variables["LD_LIBRARY_PATH"];
      origin >= TargetOrigin::directory_scan_with_siblings) {
    library_path += (library_path.empty() ? "" : ":") + get_parent_directory(path);
  }
  ImportSimulation simulation{LoaderModel{store, settings, path}};
  simulation.problems = simulation.process.get_startup_problems();
  if (!store.open_object(path).elf->is_executable) {
    // The interpreter provides the Python C API symbols to an extension module.
    std::erase_if(simulation.problems, [](LoadProblem& problem) {
      const auto is_python_api_symbol = [](const SymbolName& symbol) {
        return symbol.name.starts_with("Py") || symbol.name.starts_with("_Py");
      };
      return std::erase_if(problem.unresolved_symbols, is_python_api_symbol) != 0 && problem.unresolved_symbols.empty();
    });
  }
  open_cudnn_sublibraries(store, simulation);
  return simulation;
}

bool lacks_only_sibling_libraries(ObjectStore& store, const std::string& path, const LoadProblems& problems) {
  return !problems.empty() && std::ranges::all_of(problems, [&](const LoadProblem& problem) {
    return problem.kind == LoadProblem::Kind::missing &&
           store.open_object(join_path(get_parent_directory(path), problem.library)).elf;
  });
}

void audit_native_program(Auditor& auditor, const std::string& path, TargetOrigin origin) {
  if (!auditor.is_auditable_file(path)) return;
  const ImportSimulation simulation = simulate_native_start(auditor.store, auditor.settings, path, origin);
  const bool is_executable = auditor.store.open_object(path).elf->is_executable;
  const bool may_be_plugin = !is_executable && (origin == TargetOrigin::directory_scan ||
                                                origin == TargetOrigin::directory_scan_with_siblings);
  const auto report_problems = [&](LoadProblems ImportSimulation::*problems, Severity severity, const char* outcome) {
    auditor.load_findings.add_failure({.subject = std::string{get_file_name(path)},
                                       .outcome = outcome,
                                       .severity = severity,
                                       .problems = simulation.*problems,
                                       .simulate_load =
                                           [&](const LoaderSettings& changed_settings) {
                                             ImportSimulation rerun =
                                                 simulate_native_start(auditor.store, changed_settings, path, origin);
                                             return rerun.problems.empty() ? rerun.*problems : rerun.problems;
                                           },
                                       .program = path,
                                       .may_be_plugin = may_be_plugin});
  };
  // A private library may rely on its program to load the other libraries in its directory first.
  if (may_be_plugin && origin == TargetOrigin::directory_scan &&
      lacks_only_sibling_libraries(auditor.store, path, simulation.problems)) {
    report_problems(&ImportSimulation::problems, Severity::warn, "loads only if its directory is on the search path");
    return audit_native_program(auditor, path, TargetOrigin::directory_scan_with_siblings);
  }
  report_problems(&ImportSimulation::problems, Severity::fail, is_executable ? "would not run" : "would not load");
  report_problems(&ImportSimulation::deferred_problems, Severity::warn, "may fail");
  auditor.count_objects(simulation.process);
  if (!simulation.problems.empty()) return;
  auditor.record_loaded_process({.subject = std::string{get_file_name(path)},
                                 .process = simulation.process,
                                 .checks_all_libraries = origin == TargetOrigin::named_by_user},
                                nullptr);
}

/// Returns true if the directory contains a file to audit or cannot be read.
bool audit_directory(Auditor& auditor, const std::string& top_directory) {
  FileTree& files = auditor.store.files;
  std::set<const ObjectFile*> audited_files;
  for (std::vector<std::string> directories{top_directory}; !directories.empty();) {
    const std::string directory = std::move(directories.back());
    directories.pop_back();
    const DirectoryListing& listing = files.list_directory(directory);
    if (listing.error != 0)
      auditor.report_unreadable_path(directory, listing.error,
                                     directory == top_directory ? Severity::fail : Severity::warn);
    std::vector<std::string> paths;
    for (const DirectoryEntry& entry : listing.entries) {
      const std::string path = join_path(directory, entry.name);
      if (entry.is_directory && entry.name != "stubs") directories.push_back(path);  // Stubs are link-time only.
      const FileStatus& status = files.get_status(path);
      const bool is_library = is_library_name(entry.name);
      if (status.error == ELOOP || (status.error == EACCES && is_library))
        auditor.report_unreadable_path(path, status.error, Severity::warn);
      if (status.is_file() && (is_library || status.has_execute_permission())) paths.push_back(path);
    }
    auditor.store.read_objects(paths);
    for (const std::string& path : paths) {
      const ObjectFile& file = auditor.store.open_object(path);
      if (file.error != 0 && is_library_name(get_file_name(path)))
        auditor.report_unreadable_path(path, file.error, Severity::warn);
      // Skips scripts, linker scripts, relocatable objects and files for other CPU architectures.
      const bool is_candidate =
          file.elf ? file.elf->is_loadable && auditor.store.open_object(get_standard_loader_path(file.elf->machine)).elf
                   : has_elf_magic(file.bytes);
      if (is_candidate && audited_files.insert(&file).second)
        audit_native_program(auditor, path, TargetOrigin::directory_scan);
    }
  }
  return !audited_files.empty() || files.list_directory(top_directory).error != 0;
}

Finding make_no_targets_finding(const std::string& location, const char* evidence) {
  return {.check = "libraries.nothing",
          .cause = Cause::library_missing,
          .summary = fmt::format("{} contains no files to audit", location),
          .evidence = {evidence},
          .fix = "specify the job's executable or Python interpreter: gpucheck libs [--root DIR] PATH"};
}

}  // namespace

AuditResult audit_programs(const std::vector<std::string>& names, const AuditOptions& options) {
  if (std::error_code error; !options.root.empty() && !fs::is_directory(options.root, error)) {
    throw UsageError{fmt::format("--root {} is not a directory; unpack the image first", to_printable(options.root))};
  }
  Auditor auditor{options};
  std::vector<Program> programs;
  programs.reserve(names.size());
  for (const std::string& name : names) programs.push_back(resolve_program(auditor.store, options.variables, name));
  if (names.empty()) programs = discover_programs(auditor.store, options.variables);

  constexpr const char* no_objects_evidence = "no executable or shared library was found";
  for (const Program& program : programs) {
    auditor.result.programs.push_back(program.target_library.empty() ? program.path : program.target_library);
    if (program.kind == Program::Kind::python) audit_python_environment(auditor, program);
    if (program.kind == Program::Kind::directory && !audit_directory(auditor, program.path))
      auditor.result.findings.push_back(make_no_targets_finding(program.path, no_objects_evidence));
    if (program.kind == Program::Kind::native)
      audit_native_program(auditor, program.path,
                           names.empty() ? TargetOrigin::image_scan : TargetOrigin::named_by_user);
  }
  AuditResult result = auditor.finish_audit();
  if (result.files.empty() && !contains_failure(result.findings)) {
    const std::string location = !names.empty()         ? format_list(names)
                                 : options.root.empty() ? "this machine"
                                                        : options.root;
    result.findings.push_back(make_no_targets_finding(
        location, names.empty() ? "no Python interpreter, MPI or CUDA library was found" : no_objects_evidence));
  }
  return result;
}

}  // namespace gpucheck
