#include <unistd.h>

#include <random>

#include "base/text.hpp"
#include "checks/framework/report_section.hpp"
#include "checks/stages.hpp"
#include "checks/storage/evaluate_directories.hpp"
#include "checks/storage/storage_probes.hpp"
#include "checks/storage/storage_section.hpp"

namespace gpucheck {
namespace {

class StorageStage {
 public:
  StorageStage(StageContext& stage, StorageSection& section)
      : stage_{stage}, job_info_{stage.executor.get_job_info()}, section_{section} {}

  void run_checks() {
    form_groups();
    const ByRank<ResourceLimits> limits = collect_limits();
    inspect_directories();
    section_.directories = make_directory_rows(groups_);
    evaluate_groups();
    evaluate_limits(limits);
    write_summary();
  }

 private:
  static std::uint64_t generate_run_id() {
    std::random_device random;
    return std::uniform_int_distribution<std::uint64_t>{}(random);
  }

  /// Runs `probe` on the first rank of each group.
  template <class Arguments, class Result>
  ProbeResults<Result> run_on_groups(const Probe<Arguments, Result>& probe, const Arguments& arguments) {
    RankSet ranks;
    for (const StorageGroup& group : groups_) ranks.insert(*group.ranks.begin());
    return probe.run_on_groups(stage_.executor, make_single_group(std::move(ranks), arguments));
  }

  /// Passes each group's result to `store_result`, and removes the groups that have none.
  template <class Result, class Function>
  void update_groups(CheckId check, ProbeResults<Result> probe_results, const Function& store_result) {
    ByRank<Result> results = stage_.collect_results(check, std::move(probe_results));
    std::erase_if(groups_, [&](const StorageGroup& group) { return !results.contains(*group.ranks.begin()); });
    for (StorageGroup& group : groups_) store_result(group, results.at(*group.ranks.begin()));
  }

  void form_groups() {
    std::map<std::pair<std::string_view, std::uint64_t>, std::size_t> group_indices;
    for (const auto& [rank, key] :
         stage_.collect_results("storage.limits", storage_key_probe.run_on_all_ranks(stage_.executor))) {
      const std::string& host = job_info_.rank_infos.at(rank).host;
      const auto [entry, is_new] = group_indices.try_emplace({host, key}, groups_.size());
      if (is_new) groups_.push_back({.host = host});
      groups_[entry->second].ranks.insert(rank);
      ++rank_counts_[host];
    }
  }

  ByRank<ResourceLimits> collect_limits() {
    std::map<int, RankSet> ranks_by_count;
    for (const StorageGroup& group : groups_) ranks_by_count[rank_counts_.at(group.host)].insert(*group.ranks.begin());
    std::vector<ProbeGroup> probe_groups;
    for (auto& [rank_count, ranks] : ranks_by_count) probe_groups.push_back({std::move(ranks), rank_count});
    return stage_.collect_results("storage.limits", resource_limits_probe.run_on_groups(stage_.executor, probe_groups));
  }

  void inspect_directories() {
    const bool compares_groups = groups_.size() > 1;
    update_groups("storage.temporary", run_on_groups(inspect_directories_probe, {generate_run_id(), compares_groups}),
                  [this](StorageGroup& group, InspectionResult& result) {
                    group.directories = std::move(result.directories);
                    is_native_program_ &= result.is_native_program;
                  });
    if (!compares_groups) return;
    const auto store_states = [](StorageGroup& group, std::vector<DirectoryState>& states) {
      for (std::size_t index = 0; index < group.directories.size(); ++index)
        group.directories[index].state = std::move(states.at(index));
    };
    if (const auto writer_ranks = select_writer_ranks(groups_); !writer_ranks.empty())
      update_groups("storage.output", run_on_groups(find_test_files_probe, writer_ranks), store_states);
    update_groups("storage.temporary", run_on_groups(remove_test_files_probe, {}), store_states);
  }

  void evaluate_groups() {
    StorageFixContext context{
        .user_id = static_cast<int>(::geteuid()),
        .needs_forwarding = job_info_.launcher_kind == LauncherKind::open_mpi && rank_counts_.size() > 1,
        .timeout = get_storage_timeout(stage_.settings)};
    const auto evaluate_locations = [&] {
      Findings findings = evaluate_directories(groups_, context);
      std::ranges::move(evaluate_shared_caches(groups_, context), std::back_inserter(findings));
      return findings;
    };
    Findings findings = evaluate_locations();
    // A fix proposes only a directory that has passed the same test on every host.
    const auto can_relocate = [](const Finding& finding) {
      return finding.check != CheckId{"storage.output"} && finding.check != CheckId{"storage.data"};
    };
    if (std::ranges::any_of(findings, can_relocate)) {
      for (auto& [rank, result] : run_on_groups(inspect_alternatives_probe, {generate_run_id()}).results)
        context.alternatives.push_back({.directories = std::move(result.directories)});
      findings = evaluate_locations();
    }
    stage_.add_findings(std::move(findings));
    stage_.add_findings(evaluate_directory_sharing(groups_, context));
  }

  void evaluate_limits(const ByRank<ResourceLimits>& limits_by_rank) {
    for (const auto& [rank, limits] : limits_by_rank) {
      section_.open_file_limit = std::min(limits.open_files, section_.open_file_limit.value_or(limits.open_files));
      const auto group =
          std::ranges::lower_bound(groups_, rank, {}, [](const StorageGroup& other) { return *other.ranks.begin(); });
      // A low limit can be the reason why the rank's directories were not tested.
      const bool has_group = group != groups_.end() && *group->ranks.begin() == rank;
      for (Finding& finding : evaluate_resource_limits(limits, rank_counts_.at(job_info_.rank_infos.at(rank).host))) {
        finding.ranks = has_group ? group->ranks : RankSet{rank};
        if (is_native_program_ && !groups_.empty()) finding.severity = Severity::note;
        stage_.findings.push_back(std::move(finding));
      }
    }
  }

  void write_summary() {
    for (const DirectoryRow& row : section_.directories) {
      const bool is_option = row.kind == DirectoryKind::output || row.kind == DirectoryKind::data;
      std::string line = format_directory_row(row);
      if (row.required_bytes && !row.available_bytes && row.exists) line += "; its free space is unknown";
      (is_option ? stage_.result.lines : stage_.result.verbose_lines).push_back(std::move(line));
    }
    const std::size_t count = section_.directories.size();
    stage_.result.summary =
        fmt::format("{} director{} tested{}", count, count == 1 ? "y" : "ies",
                    rank_counts_.size() > 1 ? fmt::format(" on {} hosts", rank_counts_.size()) : "");
    if (section_.open_file_limit)
      stage_.result.summary += fmt::format(", open file limit {}", format_integer(*section_.open_file_limit));
  }

  StageContext& stage_;
  const JobInfo& job_info_;
  StorageSection& section_;
  std::vector<StorageGroup> groups_;        // In order of their first ranks.
  std::map<std::string, int> rank_counts_;  // By host.
  bool is_native_program_ = true;
};

}  // namespace

void check_storage(StageContext& stage) {
  collect_report_section<StorageSection>(stage.report, "storage", [&](std::optional<StorageSection>& section) {
    StorageStage{stage, section.emplace()}.run_checks();
  });
}

}  // namespace gpucheck
