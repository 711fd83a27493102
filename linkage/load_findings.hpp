// Converts load problems to findings: one for each cause, regardless of how many files and symbols it affects.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "diagnosis/finding.hpp"
#include "linkage/load_fix.hpp"

namespace gpucheck {

struct LoadFailure {
  std::string subject;  // "import torch", or a file name.
  std::string outcome;  // The predicate that follows `subject`: "would fail".
  Severity severity = Severity::fail;
  LoadProblems problems;
  LoadSimulator simulate_load;
  std::string program;
  const PythonEnvironment* python = nullptr;
  bool may_be_plugin = false;    // The host program may provide symbols that no known library defines.
  std::optional<CheckId> check;  // Replaces the check that the kind of problem implies.
  std::string advice;            // Replaces the installation advice that applies if no variable change is a fix.
};

class LoadFindingCollector {
 public:
  LoadFindingCollector(ObjectStore& store, const LoaderSettings& settings) : store_{&store}, settings_{&settings} {}

  void add_failure(const LoadFailure& failure);
  /// Returns whether a finding already has the file at `path` as its cause.
  [[nodiscard]] bool has_finding_for(const std::string& path) const;
  [[nodiscard]] bool has_finding_for(const Distribution& package) const {
    return reported_packages_.contains(package.get_label());
  }
  [[nodiscard]] Findings get_findings() const;

 private:
  struct Entry {
    Finding finding;
    std::vector<std::string> subjects;
  };
  const LibraryIndex& get_library_index(const LoadFailure& failure);

  ObjectStore* store_;
  const LoaderSettings* settings_;
  std::vector<Entry> entries_;
  std::map<std::string, std::size_t> entry_index_by_cause_;
  std::set<std::string> reported_packages_;
  std::map<std::string, LibraryIndex> copies_;
};

/// Returns text such as "selected by the LD_LIBRARY_PATH entry /opt/lib".
[[nodiscard]] std::string format_selection_reason(const ResolvedLibrary& library);

}  // namespace gpucheck
