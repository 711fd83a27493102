// Reports missing and conflicting requirements, with a severity that depends on their effect on the job's frameworks.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "diagnosis/finding.hpp"
#include "linkage/python/python_environment.hpp"

namespace gpucheck {

/// A package that the job is assumed to import.
struct JobPackage {
  std::string module;
  Severity import_failure_severity = Severity::fail;
};

/// `unloadable_packages` names the distributions that have a load finding. Their requirements on frameworks and on
/// NVIDIA's libraries are only noted, because that finding has the same cause.
[[nodiscard]] Findings evaluate_requirements(const PythonEnvironment& python, const std::vector<JobPackage>& packages,
                                             const std::set<std::string>& unloadable_packages);

}  // namespace gpucheck
