// Determines the rank and host that logged each event.
#include "diagnosis/log/job.hpp"

#include <algorithm>
#include <tuple>

#include "base/text.hpp"
#include "diagnosis/log/torchrun_logs.hpp"

namespace gpucheck {
namespace {

/// Maps pids, local ranks and launcher prefixes to ranks, from the lines that contain more than one of them.
class RankResolver {
 public:
  RankResolver(std::span<const ScannedLog> logs, LoggedJob& job)
      : job_{&job}, ranks_by_log_{find_torchrun_ranks(logs, job)} {
    for (const auto& [log, rank] : ranks_by_log_) job.ranks.insert(rank);
    for (const LogEvent& event : job.events) {
      // Slurm's tasks are Hydra's proxies or torchrun's agents, not the ranks.
      if (event.match->get_matched_text().starts_with("[mpiexec@")) has_inner_launcher_ = true;
      if (event.has_signature_name("torchrun-exit") || event.has_signature_name("torchrun-rank") ||
          event.has_signature_name("launcher-line")) {
        launcher_depth_ = std::max(launcher_depth_, event.origin.label_depth);
        has_inner_launcher_ = true;
      }
    }
    for (LogEvent& event : job.events) index_event(event);
  }

  void resolve_origin(LogEvent& event) const {
    LineOrigin& origin = event.origin;
    if (!origin.rank && origin.pid) origin.rank = find_unique_rank(ranks_by_pid_, {origin.host, *origin.pid});
    if (!origin.rank && origin.pid) origin.rank = find_unique_rank(ranks_by_pid_, {"", *origin.pid});
    if (!origin.rank && origin.local_rank) {
      origin.rank = find_unique_rank(ranks_by_local_rank_, {event.log, origin.label.value_or(-1), *origin.local_rank});
      const bool is_single_host =
          ranks_by_local_rank_.empty() && !origin.label && origin.host.empty() && !is_multi_host_;
      if (is_single_host) origin.rank = origin.local_rank;
    }
    if (!origin.rank) return;
    job_->ranks.insert(*origin.rank);
    if (const auto host = job_->hosts.find(*origin.rank); host != job_->hosts.end()) origin.host = host->second;
  }

 private:
  template <class Key>
  static std::optional<int> find_unique_rank(const std::map<Key, RankSet>& ranks, const Key& key) {
    const auto found = ranks.find(key);
    return found != ranks.end() && found->second.size() == 1 ? std::optional{*found->second.begin()} : std::nullopt;
  }

  void index_event(LogEvent& event) {
    static const Regex file_rank{R"((?i)(?<![a-z])(?<!node_|node-|local_)rank[._-]?(\d{1,6})\b)"};
    static const Regex torchrun{
        R"((?s)host *: ([\w.-]+).*?rank *: (\d{1,6}) \(local_rank: (\d{1,6})\)(?:.*?pid: (\d{1,9}))?)"};
    static const Regex nccl{R"((?i)^ rank (\d{1,6}) nranks (\d{1,6}))"};
    static const Regex nccl_tests{R"(Rank +(\d{1,6}) .*?Pid +(\d{1,9}) on +(\S+))"};
    static const Regex srun{R"(error: (\S+): tasks? ((?:\d{1,6}[,-])*\d{1,6})$)"};
    static const Regex world_size_pattern{R"((\d{1,6})$)"};
    const auto parse_integer_or_zero = [](std::string_view digits) { return parse_number<int>(digits).value_or(0); };

    LineOrigin& origin = event.origin;
    const std::string_view matched_text = event.match->get_matched_text();
    if (const auto log_rank = ranks_by_log_.find(event.log); log_rank != ranks_by_log_.end())
      origin.rank = log_rank->second;
    if (!origin.rank && origin.label_depth > launcher_depth_ &&
        !(has_inner_launcher_ && contains(event.match->line, "srun: "))) {
      origin.rank = origin.label;
    }
    if (const auto match = origin.rank ? std::nullopt : file_rank.find_last_match(event.log->name))
      origin.rank = parse_integer_or_zero((*match)[1]);

    if (const auto match = event.has_signature_name("torchrun-rank")
                               ? torchrun.find_first_match(event.match->get_text_from_match())
                               : std::nullopt) {
      origin.host = (*match)[1];
      origin.rank = parse_integer_or_zero((*match)[2]);
      origin.pid = parse_number<int>((*match)[4]);
      ranks_by_local_rank_[{event.log, origin.label.value_or(-1), parse_integer_or_zero((*match)[3])}].insert(
          *origin.rank);
    } else if (const auto nccl_match =
                   event.has_signature_name("nccl-rank") ? nccl.find_first_match(matched_text) : std::nullopt) {
      // A process's first communicator is the world. Later ones can be subgroups with different rank numbers.
      if (!origin.rank && !ranks_by_pid_.contains({origin.host, origin.pid.value_or(0)}))
        origin.rank = parse_integer_or_zero((*nccl_match)[1]);
      add_world_ranks(parse_integer_or_zero((*nccl_match)[2]));
    } else if (const auto row = event.has_signature_name("nccl-tests-rank") ? nccl_tests.find_first_match(matched_text)
                                                                            : std::nullopt) {
      origin = {.rank = parse_integer_or_zero((*row)[1]),
                .pid = parse_integer_or_zero((*row)[2]),
                .host = std::string{(*row)[3]}};
    } else if (const auto tasks = event.has_signature_name("srun-exit") && !has_inner_launcher_
                                      ? srun.find_first_match(matched_text)
                                      : std::nullopt) {
      add_slurm_tasks((*tasks)[2], std::string{(*tasks)[1]});
    } else if (const auto size = event.has_signature_name("world-size")
                                     ? world_size_pattern.find_first_match(matched_text)
                                     : std::nullopt) {
      add_world_ranks(parse_integer_or_zero((*size)[1]));
    }
    if (!origin.host.empty() && first_host_.empty()) first_host_ = origin.host;
    is_multi_host_ = is_multi_host_ || (!origin.host.empty() && origin.host != first_host_);
    if (origin.rank >= max_ranks) origin.rank.reset();
    if (!origin.rank) return;
    if (!origin.host.empty()) job_->hosts.emplace(*origin.rank, origin.host);
    if (!origin.pid) return;
    ranks_by_pid_[{origin.host, *origin.pid}].insert(*origin.rank);
    ranks_by_pid_[{"", *origin.pid}].insert(*origin.rank);
  }

  void add_world_ranks(int size) {
    if (size <= largest_world_size_ || size > max_world_size) return;
    largest_world_size_ = size;
    job_->ranks.merge(make_rank_range(size));
  }

  void add_slurm_tasks(std::string_view list, const std::string& host) {
    constexpr int max_tasks_per_host = 256;
    for (const std::string_view range : split_text(list, ",")) {
      const std::vector<std::string_view> bounds = split_text(range, "-");
      const int first = parse_number<int>(bounds.front()).value_or(0);
      const int last =
          std::min({parse_number<int>(bounds.back()).value_or(0), first + max_tasks_per_host, max_world_size});
      for (int rank = first; rank <= last; ++rank) {
        job_->ranks.insert(rank);
        job_->hosts.emplace(rank, host);
      }
    }
  }

  static constexpr int max_world_size = 1 << 17;
  LoggedJob* job_;
  std::map<const ScannedLog*, int> ranks_by_log_;
  int launcher_depth_ = 0;  // Prefixes up to this depth are host indices, since a launcher's lines have them.
  bool has_inner_launcher_ = false;
  int largest_world_size_ = 0;
  std::string first_host_;
  bool is_multi_host_ = false;
  std::map<std::pair<std::string, int>, RankSet> ranks_by_pid_;
  std::map<std::tuple<const ScannedLog*, int, int>, RankSet> ranks_by_local_rank_;
};

}  // namespace

void resolve_ranks(std::span<const ScannedLog> logs, LoggedJob& job) {
  const RankResolver resolver{logs, job};
  for (LogEvent& event : job.events) resolver.resolve_origin(event);
}

}  // namespace gpucheck
