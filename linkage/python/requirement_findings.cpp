#include "linkage/python/requirement_findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "linkage/cuda_versions.hpp"
#include "linkage/load_fix.hpp"
#include "linkage/python/conda_prefix.hpp"
#include "linkage/python/import_graph.hpp"
#include "linkage/python/installer.hpp"
#include "linkage/python/matching_release.hpp"
#include "linkage/python/package_metadata.hpp"

namespace gpucheck {
namespace {

constexpr std::size_t max_requirement_evidence_lines = 20;

struct UnmetDependency {
  const Dependency* dependency = nullptr;
  Severity severity = Severity::note;  // `fail` means that the import fails.
  std::string reason;                  // Follows the description of the dependency.
};

/// conda resolves its own dependency lists, which often omit or loosen those in a package's Python metadata.
bool is_waived_by_conda(const CondaPrefix& conda, const Dependency& dependency) {
  const bool is_conda_dependent = conda.is_owner_of(*dependency.dependent);
  if (dependency.installed != nullptr) return is_conda_dependent && conda.is_owner_of(*dependency.installed);
  const std::string& name = dependency.requirement.name;
  return (is_conda_dependent && !conda.has_dependency(*dependency.dependent, name)) || conda.is_native_package(name);
}

/// Returns whether the dependent raises an error on import for every version that it does not accept.
bool is_enforced_on_import(const Dependency& dependency) {
  const std::map<std::string_view, std::string_view> enforced_requirements{
      {"jax", "jaxlib"},
      {"pydantic", "pydantic-core"},
      {"transformers", "tqdm regex packaging filelock numpy tokenizers huggingface-hub safetensors pyyaml"}};
  const Distribution& dependent = *dependency.dependent;
  if (dependent.name == "pydantic" && parse_dotted_version(dependent.version) < Version{2, 12}) return false;
  const auto found = enforced_requirements.find(dependent.name);
  return found != enforced_requirements.end() && matches_any_glob(dependency.requirement.name, found->second);
}

bool uses_numpy_c_api(FileTree& files, const Distribution& package) {
  return std::ranges::any_of(package.libraries, [&files](const auto& library) {
    return contains(files.read_text_file(library.first).value_or(""), "_ARRAY_API");
  });
}

/// NumPy 2 rejects modules that were compiled for NumPy 1, and protobuf 4 rejects code from protoc before 3.19.
bool crosses_abi_boundary(const PythonEnvironment& python, const Dependency& dependency) {
  const Requirement& requirement = dependency.requirement;
  const auto is_boundary = [&](const char* first_new_version, const char* first_rejected_version) {
    return parse_dotted_version(dependency.installed->version) >= parse_dotted_version(first_new_version) &&
           std::ranges::any_of(requirement.clauses, [&](const VersionClause& clause) {
             return !clause.accepts(dependency.installed->version) && !clause.accepts(first_rejected_version) &&
                    !clause.requires_newer_than(first_rejected_version);
           });
  };
  if (requirement.name == "numpy")
    return is_boundary("2", "2.0.2") && uses_numpy_c_api(python.get_files(), *dependency.dependent);
  return requirement.name == "protobuf" && is_boundary("4", "3.20.3") &&
         find_env_variable(python.variables, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION") != "python";
}

/// Returns whether the installed version is not a PEP 440 version, or is a pre-release of an accepted one. NVIDIA's
/// images have versions such as 2.6.0a0+df5bbc09d1, which a fix must not replace with the public 2.6.0.
bool is_vendor_version(const Dependency& dependency) {
  const std::string& text = dependency.installed->version;
  const std::optional<PackageVersion> version = parse_package_version(text);
  if (!version) return true;
  std::string release = text.substr(0, text.find_first_not_of("0123456789."));
  if (release.ends_with('.')) release.pop_back();
  return (version->pre || version->dev) && dependency.requirement.accepts(release);
}

bool is_too_old(const Dependency& dependency) {
  return std::ranges::any_of(dependency.requirement.clauses, [&](const VersionClause& clause) {
    return clause.requires_newer_than(dependency.installed->version);
  });
}

/// Rates the unmet dependencies of one job package.
class DependencyRater {
 public:
  DependencyRater(const PythonEnvironment& python, const std::string& module, const Distribution& package)
      : python_{&python}, module_{module}, package_{&package}, imports_{python, {module}} {}

  UnmetDependency rate_dependency(const Dependency& dependency) {
    return dependency.installed == nullptr ? rate_missing_dependency(dependency) : rate_version_conflict(dependency);
  }

 private:
  UnmetDependency rate_missing_dependency(const Dependency& dependency) {
    // transformers reads the metadata, so a module without any does not satisfy it. It skips an absent tokenizers.
    const bool has_module = has_conventional_module(*python_, dependency.requirement.name);
    if (dependency.dependent == package_ && is_enforced_on_import(dependency) &&
        dependency.requirement.name != "tokenizers" && (!has_module || package_->name == "transformers"))
      return {&dependency, Severity::fail, fmt::format("; {} checks this on import", package_->name)};
    if (has_module) return {&dependency, Severity::note, "; its module exists, without that metadata"};
    if (imports_.is_imported(dependency))
      return {&dependency, Severity::fail, fmt::format("; `import {}` needs it", module_)};
    if (is_imported_by_optimizers(dependency))
      return {&dependency, Severity::fail, "; torch._dynamo needs it, and every optimizer imports that"};
    return {&dependency, dependency.dependent == package_ ? Severity::warn : Severity::note};
  }

  UnmetDependency rate_version_conflict(const Dependency& dependency) {
    const bool is_direct = dependency.dependent == package_;
    if (is_enforced_on_import(dependency) && (is_direct || imports_.is_imported(dependency)))
      return {&dependency, Severity::fail, fmt::format("; {} checks this on import", dependency.dependent->name)};
    if (!imports_.is_imported(dependency)) {
      // Each PyTorch release uses the internals of one Triton release.
      const bool is_used_later =
          dependency.requirement.name == "triton" || (is_too_old(dependency) && is_imported_by_optimizers(dependency));
      return {&dependency,
              is_direct && is_used_later && !is_vendor_version(dependency) ? Severity::warn : Severity::note};
    }
    if (const std::optional<std::string> name = imports_.find_undefined_name(*dependency.installed))
      return {&dependency, Severity::fail, fmt::format("; it lacks {}, which `import {}` needs", *name, module_)};
    if (is_vendor_version(dependency)) return {&dependency};
    const bool is_dependent_imported = is_direct || imports_.is_imported({.installed = dependency.dependent});
    if (is_dependent_imported && crosses_abi_boundary(*python_, dependency))
      return {&dependency, Severity::fail, "; that major version rejects code that was built for the previous one"};
    return {&dependency, Severity::warn, fmt::format("; `import {}` uses it", module_)};
  }

  bool is_imported_by_optimizers(const Dependency& dependency) {
    if (module_ != "torch" || parse_dotted_version(package_->version) < Version{2, 1}) return false;
    if (!optimizer_imports_) optimizer_imports_ = ImportGraph{*python_, {"torch._dynamo"}};
    return optimizer_imports_->is_imported(dependency);
  }

  const PythonEnvironment* python_;
  std::string module_;
  const Distribution* package_;
  ImportGraph imports_;
  std::optional<ImportGraph> optimizer_imports_;
};

const Distribution* find_module_distribution(const PythonEnvironment& python, const std::string& module) {
  const std::string name = normalize_distribution_name(module);
  for (const Distribution& package : python.get_distributions()) {
    const bool is_variant = matches_any_glob(package.name, fmt::format("{0}-[cg]pu {0}-cu*[0-9]*", name));
    if (is_variant || is_conventional_module(module, package.name)) return python.find_distribution(package.name);
  }
  return nullptr;
}

std::string format_dependency(const Dependency& dependency) {
  const std::string text =
      fmt::format("{} requires {}", dependency.dependent->get_label(), dependency.requirement.format());
  if (dependency.installed == nullptr) return text + ", which is not installed";
  const std::string& site = dependency.installed->site;
  return fmt::format("{}, but {} is installed{}", text, dependency.installed->version,
                     site == dependency.dependent->site ? "" : " in " + site);
}

/// Returns the URL of a requirement "name @ URL". In an index, that name may belong to an unrelated project.
std::optional<std::string> find_requirement_url(const Dependency& dependency) {
  for (const std::string& text : dependency.dependent->requirements) {
    const std::optional<Requirement> requirement = parse_requirement(text);
    const std::size_t at_sign = text.find('@');
    if (!requirement || at_sign >= text.find(';') || requirement->name != dependency.requirement.name ||
        requirement->marker != dependency.requirement.marker)
      continue;
    const std::string_view rest = trim_whitespace(std::string_view{text}.substr(at_sign + 1));
    return std::string{rest.substr(0, rest.find_first_of(" \t"))};
  }
  return std::nullopt;
}

/// Returns a command that meets `unmet`, and keeps the other requirements in `constraints` on the same packages met.
std::string format_requirements_install(const PythonEnvironment& python, const std::vector<UnmetDependency>& unmet,
                                        const std::vector<const Dependency*>& constraints) {
  std::map<std::string, Requirement> requirements;
  std::vector<std::string> arguments;
  for (const UnmetDependency& element : unmet) {
    const Dependency& dependency = *element.dependency;
    if (dependency.requirement.name == "torch" && dependency.installed != nullptr) {
      if (const std::optional<std::string> command = format_torch_match_command(python, *dependency.dependent))
        return *command;
    }
    if (const std::optional<std::string> url = find_requirement_url(dependency)) {
      arguments.push_back(dependency.requirement.format() + " @ " + *url);
    } else {
      requirements.try_emplace(dependency.requirement.name, dependency.requirement);
    }
  }
  for (const Dependency* constraint : constraints) {
    const auto found = requirements.find(constraint->requirement.name);
    if (found == requirements.end()) continue;
    std::vector<VersionClause>& clauses = found->second.clauses;
    for (const VersionClause& clause : constraint->requirement.clauses) {
      if (std::ranges::count(clauses, clause.format(), &VersionClause::format) == 0) clauses.push_back(clause);
    }
  }
  for (const auto& [name, requirement] : requirements) arguments.push_back(requirement.format());
  return format_install_command(python, arguments);
}

/// Returns the first distribution `name` that is not in `site`, or null.
const Distribution* find_distribution_outside(const PythonEnvironment& python, const std::string& name,
                                              const std::string& site) {
  for (const Distribution& package : python.get_distributions()) {
    if (package.name == name && package.site != site) return &package;
  }
  return nullptr;
}

/// Returns a command that removes `site` from sys.path, if it is the user site directory or an entry of PYTHONPATH.
std::optional<std::string> format_site_removal_command(const PythonEnvironment& python, const std::string& site) {
  FileTree& files = python.get_files();
  const std::string python_path = find_env_variable(python.variables, "PYTHONPATH").value_or("");
  for (const std::string_view entry : split_text(python_path, ":")) {
    if (files.get_status(files.make_absolute(entry)).path == files.get_status(site).path)
      return format_entry_removal_command(python.variables, "PYTHONPATH", std::string{entry});
  }
  return site == python.user_site ? std::optional<std::string>{"export PYTHONNOUSERSITE=1"} : std::nullopt;
}

/// Installing has no effect while PYTHONPATH or the user site directory shadows the result. The fix removes such a
/// directory from sys.path, unless that would lose another distribution.
std::string format_requirements_fix(const PythonEnvironment& python, std::vector<UnmetDependency> unmet,
                                    const std::vector<const Dependency*>& constraints) {
  const Distribution* shadowing = unmet.front().dependency->installed;
  const auto is_only_copy = [&](const Distribution& package) {
    return package.name != shadowing->name &&
           find_distribution_outside(python, package.name, shadowing->site) == nullptr;
  };
  const std::optional<std::string> removal =
      shadowing == nullptr || std::ranges::any_of(python.get_distributions(), is_only_copy)
          ? std::nullopt
          : format_site_removal_command(python, shadowing->site);
  if (!removal) return format_requirements_install(python, unmet, constraints);
  std::erase_if(unmet, [&](const UnmetDependency& element) {
    const Requirement& requirement = element.dependency->requirement;
    const Distribution* next = find_distribution_outside(python, requirement.name, shadowing->site);
    return next != nullptr && requirement.accepts(next->version);
  });
  if (unmet.empty()) return *removal;
  // `removal` is last, because it can end with a comment.
  return fmt::format("(unset PYTHONPATH; export PYTHONNOUSERSITE=1; {}) && {}",
                     format_requirements_install(python, unmet, constraints), *removal);
}

Finding make_requirements_finding(const std::vector<UnmetDependency>& unmet, std::string summary) {
  Finding finding{
      .check = "libraries.requirements",
      .severity = unmet.front().severity,
      .cause = unmet.front().dependency->installed == nullptr ? Cause::library_missing : Cause::library_mismatch,
      .summary = std::move(summary)};
  for (const UnmetDependency& element : unmet)
    finding.evidence.push_back(format_dependency(*element.dependency) + element.reason);
  if (unmet.size() > max_requirement_evidence_lines) {
    finding.evidence.resize(max_requirement_evidence_lines);
    finding.evidence.push_back(fmt::format("and {} more", unmet.size() - max_requirement_evidence_lines));
  }
  return finding;
}

class RequirementAudit {
 public:
  RequirementAudit(const PythonEnvironment& python, const std::set<std::string>& unloadable_packages)
      : python_{&python}, unloadable_packages_{&unloadable_packages}, dependencies_{list_all_dependencies(python)} {
    // A virtual environment can include the packages of the conda environment that it was created from.
    const bool includes_base = std::ranges::any_of(python.path, [&](const std::string& directory) {
      return directory.starts_with(join_path(python.base_prefix, "lib/"));
    });
    const std::optional<CondaPrefix> conda =
        includes_base ? CondaPrefix::open(python.get_files(), python.base_prefix) : std::nullopt;
    for (const Dependency& dependency : dependencies_) {
      if (!dependency.is_met() && !(conda && is_waived_by_conda(*conda, dependency)))
        unreported_.try_emplace(&dependency);
    }
  }

  Findings evaluate_packages(std::vector<JobPackage> job_packages) {
    if (unreported_.empty()) return {};
    std::ranges::stable_sort(job_packages, std::greater{}, &JobPackage::import_failure_severity);
    std::vector<const Dependency*> constraints;
    for (const JobPackage& job_package : job_packages)
      std::ranges::copy(list_job_dependencies(job_package), std::back_inserter(constraints));
    std::erase_if(constraints, [](const Dependency* dependency) {
      return dependency->installed != nullptr && !dependency->is_met();
    });
    Findings findings;
    for (const JobPackage& job_package : job_packages) {
      if (std::optional<Finding> finding = evaluate_package(job_package, constraints))
        findings.push_back(std::move(*finding));
    }
    std::vector<UnmetDependency> others;
    for (const auto& [dependency, reason] : unreported_) others.push_back({dependency, Severity::note, reason});
    if (others.empty()) return findings;
    findings.push_back(make_requirements_finding(
        others, fmt::format("the installed packages have {}", format_count(std::ssize(others), "unmet requirement"))));
    return findings;
  }

 private:
  [[nodiscard]] std::vector<const Dependency*> list_job_dependencies(const JobPackage& job_package) const {
    const Distribution* package = find_module_distribution(*python_, job_package.module);
    return package == nullptr ? std::vector<const Dependency*>{}
                              : select_transitive_dependencies(dependencies_, *package);
  }

  [[nodiscard]] bool has_load_finding(const Distribution& package, const Dependency& dependency) const {
    return (unloadable_packages_->contains(package.name) ||
            unloadable_packages_->contains(dependency.dependent->name)) &&
           matches_any_glob(dependency.requirement.name, "torch tensorflow nvidia-* cuda-toolkit");
  }

  std::optional<Finding> evaluate_package(const JobPackage& job_package,
                                          const std::vector<const Dependency*>& constraints) {
    const Distribution* package = find_module_distribution(*python_, job_package.module);
    std::optional<DependencyRater> rater;  // Parses source files, so a healthy package has none.
    std::vector<UnmetDependency> unmet;
    for (const Dependency* dependency : list_job_dependencies(job_package)) {
      const bool has_warning = warned_.contains(dependency);
      if (!(has_warning || unreported_.contains(dependency)) ||
          reported_missing_.contains(dependency->requirement.name) || has_load_finding(*package, *dependency))
        continue;
      if (!rater) rater.emplace(*python_, job_package.module, *package);
      UnmetDependency rated = rater->rate_dependency(*dependency);
      if (!has_warning) unreported_[dependency] = rated.reason;
      if (std::min(rated.severity, job_package.import_failure_severity) >
          (has_warning ? Severity::warn : Severity::note))
        unmet.push_back(std::move(rated));
    }
    if (unmet.empty()) return std::nullopt;
    std::ranges::stable_sort(unmet, std::greater{}, &UnmetDependency::severity);

    std::vector<std::string> names;
    for (const UnmetDependency& element : unmet) {
      const std::string& name = element.dependency->requirement.name;
      if (std::ranges::count(names, name) == 0) names.push_back(name);
      unreported_.erase(element.dependency);
      warned_.erase(element.dependency);
      if (element.severity == Severity::warn) warned_.insert(element.dependency);
      if (element.dependency->installed == nullptr && element.severity == Severity::fail)
        reported_missing_.insert(name);
    }
    Finding finding = make_requirements_finding(
        unmet, fmt::format("{} {} fail: it has {} on {}", package->get_label(),
                           unmet.front().severity == Severity::fail ? "would" : "may",
                           names.size() == 1 ? "an unmet requirement" : "unmet requirements", format_list(names)));
    finding.severity = std::min(finding.severity, job_package.import_failure_severity);
    finding.fix = format_requirements_fix(*python_, unmet, constraints);
    return finding;
  }

  const PythonEnvironment* python_;
  const std::set<std::string>* unloadable_packages_;
  std::vector<Dependency> dependencies_;
  std::map<const Dependency*, std::string> unreported_;  // The unmet dependencies, with UnmetDependency::reason.
  std::set<const Dependency*> warned_;                   // These can still fail the import of another job package.
  std::set<std::string> reported_missing_;  // One failure is enough for a distribution that several packages need.
};

}  // namespace

Findings evaluate_requirements(const PythonEnvironment& python, const std::vector<JobPackage>& packages,
                               const std::set<std::string>& unloadable_packages) {
  return RequirementAudit{python, unloadable_packages}.evaluate_packages(packages);
}

}  // namespace gpucheck
