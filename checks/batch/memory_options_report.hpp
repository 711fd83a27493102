// Renders the planner's result: the table of the options that fit, or the reason why none does.
#pragma once

#include "checks/batch/batch_report.hpp"
#include "workload/memory_options.hpp"

namespace gpucheck {

inline constexpr std::string_view default_memory_fix = "use GPUs with more memory, or smaller inputs";

class MemoryOptionsReport {
 public:
  /// Plans the options. `batch` is the size that the report describes. `budget` must have a capacity, and it and
  /// `planner` must outlive this object.
  MemoryOptionsReport(const BatchSizePlanner& planner, const MemoryBudget& budget, int rank_count, Index batch);

  [[nodiscard]] const std::vector<MemoryOption>& get_options() const { return options_; }
  [[nodiscard]] const std::vector<std::string>& get_lines() const { return lines_; }
  /// Names the least invasive option that passes the allocator replay, on the job's GPUs if there is one.
  [[nodiscard]] std::string describe_option_fix() const;

 private:
  /// Explains why no GPU count suffices.
  void add_lower_bound(Index batch);
  void add_option_table();

  const MemoryBudget& budget_;
  int rank_count_;
  MemoryOptionPlanner option_planner_;
  std::vector<MemoryOption> options_;
  std::vector<std::string> lines_;
  std::string fallback_fix_{default_memory_fix};  // If no option passes the replay.
};

}  // namespace gpucheck
