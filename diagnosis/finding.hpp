// The result of a check that found something to report.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/json.hpp"
#include "base/named_enum.hpp"
#include "base/rank_set.hpp"
#include "diagnosis/check_id.hpp"

namespace gpucheck {

enum class Severity {
  note,  // Informational; requires no action.
  warn,  // Unusual; the job would run.
  fail,  // The job would crash, hang, compute wrong results or run far too slowly.
};
GPUCHECK_ENUM_NAMES(Severity, "note", "warn", "fail")

enum class Cause {
  launcher_mismatch,
  library_missing,
  library_mismatch,
  driver,
  gpu_architecture,
  gpu_binding,
  gpu_memory,
  host_memory,
  shared_memory,
  locked_memory,
  network,
  hardware,
  application,
  storage,
  interrupted,
  unknown,
};
GPUCHECK_ENUM_NAMES(Cause, "launcher-mismatch", "library-missing", "library-mismatch", "driver", "gpu-architecture",
                    "gpu-binding", "gpu-memory", "host-memory", "shared-memory", "locked-memory", "network", "hardware",
                    "application", "storage", "interrupted", "unknown")

/// What a finding is about, for the code that relates findings to each other. It is not part of a report.
struct FindingSubject {
  std::vector<std::string>
      variables;          // Environment variables that differ between ranks, or that can cause the finding.
  std::string gpu_model;  // Set if the finding applies only to GPUs with this name.
  bool is_collective_failure = false;  // Communicator initialization or a collective has failed.
};
GPUCHECK_JSON(FindingSubject, variables, gpu_model, is_collective_failure)

struct Finding {
  CheckId check;
  Severity severity = Severity::fail;
  Cause cause = Cause::unknown;
  RankSet ranks;           // The faulty ranks, not those that the fault affected.
  bool confirmed = false;  // The evidence shows that the fault is in `ranks`.
  std::string summary;     // One line. The report adds the ranks and their hosts.
  std::vector<std::string> evidence;
  std::string fix;
  FindingSubject subject;
};
GPUCHECK_REPORT_JSON(Finding, (check, "check"), (severity, "severity"), (cause, "cause"), (ranks, "ranks"),
                     (confirmed, "confirmed"), (summary, "summary"), (evidence, "evidence"), (fix, "fix"))

using Findings = std::vector<Finding>;

[[nodiscard]] bool contains_failure(std::span<const Finding> findings);

/// Merges findings that differ only in `ranks` and `evidence`, keeping the first few distinct lines of evidence.
[[nodiscard]] Findings merge_findings(Findings findings);

}  // namespace gpucheck
