#include "diagnosis/log/torchrun_logs.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "base/text.hpp"

namespace gpucheck {
namespace {

/// Returns the ranks of local rank 0 that the logs allow for a job's only run directory. The result is empty if
/// only the world size is known, and exceeds `local_rank_count`.
RankSet find_first_ranks_of_only_host(const LoggedJob& job, int local_rank_count) {
  static const Regex summary_ranks{R"(rank *: (\d{1,6}) \(local_rank: (\d{1,6})\))"};
  static const Regex world_size{R"((\d{1,6})$)"};
  RankSet first_ranks;
  for (const LogEvent* event : job.find_events("torchrun-rank")) {
    if (const auto match = summary_ranks.find_first_match(event->match->get_matched_text()))
      first_ranks.insert(*parse_number<int>((*match)[1]) - *parse_number<int>((*match)[2]));
  }
  if (!first_ranks.empty()) return first_ranks;
  for (const LogEvent& event : job.events) {
    if (!event.has_signature_name("world-size") && !event.has_signature_name("nccl-rank")) continue;
    const auto match = world_size.find_first_match(event.match->get_matched_text());
    if (match && parse_number<int>((*match)[1]) > local_rank_count) return {};
  }
  return {0};
}

}  // namespace

std::optional<TorchrunLogPath> parse_torchrun_log_path(const std::string& path) {
  static const Regex layout{R"(\A(.*)/attempt_(\d{1,6})/(\d{1,4})/(?:std(?:out|err)\.log|error\.json)[.\w]*\z)"};
  if (!contains(path, ".log") && !contains(path, ".json")) return std::nullopt;
  const std::string absolute_path = std::filesystem::absolute(path).lexically_normal();
  const auto match = layout.find_first_match(absolute_path);
  if (!match) return std::nullopt;
  return TorchrunLogPath{std::string{(*match)[1]}, *parse_number<int>((*match)[2]), *parse_number<int>((*match)[3])};
}

std::map<const ScannedLog*, int> find_torchrun_ranks(std::span<const ScannedLog> logs, const LoggedJob& job) {
  std::map<const ScannedLog*, TorchrunLogPath> paths;
  std::map<std::string, RankSet> first_ranks_by_directory;  // The candidates for the rank of local rank 0.
  int local_rank_count = 0;
  for (const ScannedLog& log : logs) {
    const auto path = parse_torchrun_log_path(log.name);
    if (!path) continue;
    paths.emplace(&log, *path);
    first_ranks_by_directory.try_emplace(path->run_directory);
    local_rank_count = std::max(local_rank_count, path->local_rank + 1);
  }
  for (const LogEvent& event : job.events) {
    const auto path = paths.find(event.log);
    // Only PyTorch's prefix is certain to be a global rank.
    if (path != paths.end() && event.origin.rank &&
        contains(event.match->line, fmt::format("[rank{}]:", *event.origin.rank)))
      first_ranks_by_directory[path->second.run_directory].insert(*event.origin.rank - path->second.local_rank);
  }
  if (first_ranks_by_directory.size() == 1 && first_ranks_by_directory.begin()->second.empty())
    first_ranks_by_directory.begin()->second = find_first_ranks_of_only_host(job, local_rank_count);

  std::map<const ScannedLog*, int> ranks;
  for (const auto& [log, path] : paths) {
    const RankSet& first_ranks = first_ranks_by_directory.at(path.run_directory);
    if (first_ranks.size() != 1) continue;
    const int rank = *first_ranks.begin() + path.local_rank;
    if (rank >= path.local_rank && rank < max_ranks) ranks.emplace(log, rank);
  }
  return ranks;
}

}  // namespace gpucheck
