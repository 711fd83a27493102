// Detects faults that appear only when the lines of several ranks are compared.
#include "diagnosis/log/failure_analysis.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"

namespace gpucheck {
namespace {

struct TimeoutGroup {
  RankSet ranks;
  const LogEvent* first = nullptr;
  std::int64_t sequence_number = 0;
};

/// Groups the ranks by the collective in which each first timed out.
std::map<std::string, TimeoutGroup> group_ranks_by_collective(const LoggedJob& job) {
  static const Regex work_pattern{R"(SeqNum=(\d+), OpType=(\w+)(?:, (?:NumelIn=(\d+)|TensorShape))?)"};
  std::map<std::string, TimeoutGroup> groups;
  RankSet grouped_ranks;
  for (const LogEvent* event : job.find_events("collective-timeout")) {
    const auto match = work_pattern.find_first_match(get_message_from_match(*event->match));
    if (!match || !event->origin.rank || !grouped_ranks.insert(*event->origin.rank).second) continue;
    std::string name = fmt::format("{} number {}", (*match)[2], (*match)[1]);
    const bool requires_equal_sizes =
        (*match)[2] == "ALLREDUCE" || (*match)[2] == "BROADCAST" || contains((*match)[2], "_BASE");
    if (requires_equal_sizes && !(*match)[3].empty()) name += fmt::format(" of {} elements", (*match)[3]);
    TimeoutGroup& timeout_group =
        groups.try_emplace(name, TimeoutGroup{{}, event, parse_number<std::int64_t>((*match)[1]).value_or(0)})
            .first->second;
    timeout_group.ranks.insert(*event->origin.rank);
  }
  return groups;
}

bool spans_hosts(const LoggedJob& job) {
  if (!job.find_events("several-hosts").empty()) return true;
  if (!job.find_events("one-host").empty()) return false;
  std::set<std::string_view> hosts;
  for (const LogEvent& event : job.events) {
    if (!event.origin.host.empty())
      hosts.insert(std::string_view{event.origin.host}.substr(0, event.origin.host.find('.')));
  }
  constexpr std::size_t max_gpus_per_host = 8;
  return hosts.size() > 1 || job.ranks.size() > max_gpus_per_host;
}

void attribute_to_absent_ranks(RankSet absent_ranks, FailureAnalysis& analysis) {
  analysis.faulty_ranks = std::move(absent_ranks);
  analysis.summary = "a rank did not call the collective in which the others timed out";
  analysis.fix =
      "check that rank's last log lines or `py-spy dump`: it may be saving a checkpoint, evaluating, waiting for data, "
      "or out of batches; increase the timeout if that work is expected";
  analysis.candidates = {{Cause::application, "its process is running, and its stack trace is in application code"},
                         {Cause::hardware, "its host's `dmesg` has an Xid at that time"},
                         {Cause::host_memory, "its process has exited, and `dmesg` shows the OOM killer"}};
}

void attribute_to_transport(const LoggedJob& job, bool is_first_collective, FailureAnalysis& analysis) {
  const CandidateCause network{Cause::network,
                               "the job works on one host; NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1 changes the result"};
  const CandidateCause hardware{Cause::hardware,
                                is_first_collective
                                    ? "NCCL_P2P_DISABLE=1 avoids the hang: ACS or the IOMMU blocks peer-to-peer access"
                                    : "a host's `dmesg` has an Xid at that time"};
  analysis.candidates = spans_hosts(job) ? std::vector{network, hardware} : std::vector{hardware, network};
  analysis.cause = analysis.candidates.front().cause;
  analysis.summary = is_first_collective
                         ? "the first collective hangs on every rank, so no data is transferred between the GPUs"
                         : "every rank hangs in the same collective, so a link or a GPU has failed";
  analysis.fix =
      analysis.cause == Cause::network
          ? "set NCCL_SOCKET_IFNAME to the interface that connects the hosts, and check the ports with `ibstat`"
      : is_first_collective ? "export NCCL_P2P_DISABLE=1 as a workaround; disable ACS, or boot with iommu=pt"
                            : "check `dmesg` for Xid errors, and exclude that GPU";
}

FailureAnalysis describe_singletons(const LogEvent& singleton, const LogEvent& supporting_event) {
  const Signature& signature = singleton.get_signature();
  return {.cause = signature.cause,
          .summary = std::string{signature.summary},
          .fix = std::string{signature.fix},
          .quoted_events = {&singleton, &supporting_event}};
}

}  // namespace

void evaluate_collective_timeouts(const LoggedJob& job, FailureAnalysis& analysis) {
  static const Regex missing_rank_pattern{
      R"((?is)(?|Ranks? (\d{1,6})(?:, \d+)* failed to pass|missing ranks: ?\[?(\d{1,6})(?:, |\](?!<))|missing ranks:.*?(?<![\d.])(\d{1,6}): \[))"};
  for (const LogEvent* event : job.find_events("collective-timeout")) {
    if (const auto match = missing_rank_pattern.find_first_match(event->match->line))
      return attribute_to_absent_ranks({*parse_number<int>((*match)[1])}, analysis);
  }
  const std::map<std::string, TimeoutGroup> groups = group_ranks_by_collective(job);
  if (groups.empty()) return;
  const auto& [majority_name, majority] =
      *std::ranges::max_element(groups, {}, [](const auto& group) { return group.second.ranks.size(); });

  if (groups.size() > 1) {
    constexpr std::size_t max_quoted_groups = 4;
    RankSet minority_ranks;
    analysis.quoted_events.clear();
    for (const auto& [name, timeout_group] : groups) {
      if (&timeout_group != &majority) minority_ranks.insert(timeout_group.ranks.begin(), timeout_group.ranks.end());
      if (analysis.quoted_events.size() == max_quoted_groups) continue;
      analysis.quoted_events.push_back(timeout_group.first);
      analysis.notes.push_back(fmt::format("{} waited in {}", format_rank_label(timeout_group.ranks), name));
    }
    if (minority_ranks.size() < majority.ranks.size()) analysis.faulty_ranks = minority_ranks;
    analysis.summary = "the ranks were in different collectives when they timed out";
    analysis.fix =
        "make every rank call the same collectives in the same order: check for a collective under `if rank == 0`, and "
        "for uneven batch counts; TORCH_DISTRIBUTED_DEBUG=DETAIL reports the call";
    analysis.candidates.clear();
    return;
  }

  analysis.notes.push_back(fmt::format("{} waited in {}", format_rank_label(majority.ranks), majority_name));
  RankSet absent_ranks = job.ranks;
  absent_ranks.merge(make_rank_range(*majority.ranks.rbegin()));
  std::erase_if(absent_ranks, [&](int rank) { return majority.ranks.contains(rank); });
  constexpr std::int64_t max_initial_sequence_number = 2;
  const bool is_first_collective = majority.sequence_number <= max_initial_sequence_number;
  // A launcher terminates the job at the first timeout, so many ranks without a message are not evidence.
  constexpr std::size_t min_waiting_ranks_per_absent_rank = 4;
  if (absent_ranks.size() == 1 ||
      (!absent_ranks.empty() && absent_ranks.size() * min_waiting_ranks_per_absent_rank <= majority.ranks.size()))
    return attribute_to_absent_ranks(absent_ranks, analysis);
  const bool has_world_size = !job.find_events("nccl-rank").empty() || !job.find_events("world-size").empty();
  if (is_first_collective ? absent_ranks.empty() || spans_hosts(job) : absent_ranks.empty() && has_world_size)
    attribute_to_transport(job, is_first_collective, analysis);
}

std::optional<FailureAnalysis> evaluate_singletons(const LoggedJob& job, bool has_failed) {
  // One such line is a single-process job. A repetition without progress in between comes from a second process.
  constexpr std::int64_t max_line_distance = 8;
  const std::vector<const LogEvent*> events = job.find_events("singletons");
  for (auto first = events.begin(); first != events.end(); ++first) {
    for (auto second = first + 1; second != events.end() && second - first <= max_line_distance; ++second) {
      const LogEvent& first_event = **first;
      const LogEvent& second_event = **second;
      const bool is_other_process =
          first_event.origin.label != second_event.origin.label ||
          (first_event.log == second_event.log &&
           second_event.match->line_number - first_event.match->line_number <= max_line_distance &&
           get_message_prefix(*first_event.match).size() == get_message_prefix(*second_event.match).size() &&
           find_preceding_step(first_event) == find_preceding_step(second_event));
      if (!is_other_process || first_event.match->get_matched_text() != second_event.match->get_matched_text())
        continue;
      return describe_singletons(first_event, second_event);
    }
  }
  // An excerpt can have the line of only one process, after the command that started several. A healthy script can also
  // run a single process after such a command, so this requires a failure.
  const std::vector<const LogEvent*> commands = job.find_events("multi-process-command");
  if (!has_failed || commands.empty() || events.empty()) return std::nullopt;
  const LogEvent& command = *commands.back();
  const LogEvent& singleton = *events.back();
  if (singleton.log == command.log && &command < &singleton && count_progress_between(command, singleton) == 0)
    return describe_singletons(singleton, command);
  return std::nullopt;
}

std::optional<FailureAnalysis> evaluate_bootstrap_addresses(const LoggedJob& job) {
  static const Regex interface_pattern{R"(([\w.-]+):([\da-f.:]+)(?:%\S+)?<)"};
  if (!job.find_events("nccl-ready").empty()) return std::nullopt;
  std::map<std::string_view, const LogEvent*> events_by_address;
  for (const LogEvent* event : job.find_events("nccl-interface")) {
    const auto match = interface_pattern.find_first_match(event->match->get_text_from_match());
    if (!match || event->origin.host.empty()) continue;
    const LogEvent* first = events_by_address.emplace((*match)[2], event).first->second;
    if (first->origin.host == event->origin.host) continue;
    return FailureAnalysis{
        .cause = Cause::network,
        .summary =
            fmt::format("NCCL selected {}, whose address {} is the same on {} and {} and is not routable between them",
                        (*match)[1], (*match)[2], first->origin.host, event->origin.host),
        .fix =
            "set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that connects the hosts (see "
            "`ip -br addr`)",
        .quoted_events = {first, event}};
  }
  return std::nullopt;
}

}  // namespace gpucheck
