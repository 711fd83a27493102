// Finds the root cause in a job's logs.
#pragma once

#include <map>
#include <span>
#include <string>

#include "diagnosis/finding.hpp"
#include "diagnosis/log/scan.hpp"
#include "diagnosis/secrets.hpp"

namespace gpucheck {

struct Explanation {
  Findings findings;                 // At most one failure, then warnings and notes.
  std::map<int, std::string> hosts;  // By rank, where the logs contain the host.
};

/// Analyzes `logs`, which belong to one job. Masks `secrets` and any credentials that the logs contain.
[[nodiscard]] Explanation explain_logs(std::span<const ScannedLog> logs, Secrets secrets);

}  // namespace gpucheck
