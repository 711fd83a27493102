#include "checks/storage/evaluate_directories.hpp"

#include <cstring>

#include "base/text.hpp"
#include "checks/framework/majority.hpp"

namespace gpucheck {
namespace {

using DirectoryList = std::vector<const TestedDirectory*>;

CheckId get_directory_check(DirectoryKind kind) {
  if (kind == DirectoryKind::temporary) return "storage.temporary";
  if (kind == DirectoryKind::output) return "storage.output";
  if (kind == DirectoryKind::data) return "storage.data";
  return "storage.cache";
}

std::string format_directory_label(const JobDirectory& directory) {
  return fmt::format("{} {}", get_kind_info(directory.kind).label, directory.path.empty() ? "\"\"" : directory.path);
}

std::string format_mount_description(const Mount& mount) {
  return fmt::format("{} ({}{})", mount.point, mount.type,
                     mount.source == mount.type || mount.source == "none" ? "" : ", " + mount.source);
}

std::string format_fault_predicate(const TestedDirectory& directory, DirectoryFault fault) {
  using enum DirectoryFault;
  const bool is_written = directory.access >= DirectoryAccess::write;
  switch (fault) {
    case unresponsive:
      return "is on a mount that does not respond";
    case broken_mount:
      return "is on a stale or failing mount";
    case wrong_data:
      return "returns other data than was written";
    case missing:
      return directory.state.has_entries ? "contains links to missing files" : "does not exist";
    case not_directory:
      return "is not a directory";
    case read_only:
      return "is on a read-only file system";
    case full:
      return "is on a full file system";
    case over_quota:
      return "is over its disk quota";
    case no_inodes:
      return "is on a file system with no free inodes";
    case file_size_limit:
      return "cannot be written under the file size limit (ulimit -f)";
    case task_limit:
      return "was not tested, because no thread could be started";
    case empty:
      return "is empty or has only empty subdirectories";
    case noexec:
      return "is on a noexec mount, from which compiled code cannot be loaded";
    case insufficient_space:
      return "has too little free space";
    case nearly_full:
      return "is nearly out of space";
    case few_inodes:
      return "is nearly out of inodes";
    case unreadable_entry:
      return "contains an entry that cannot be read";
    case undeletable:
      return "does not allow files to be deleted";
    case not_created:
      return "does not exist yet";
    default:
      return is_written ? "is not writable" : "is not readable";
  }
}

std::string format_fault_evidence(const StorageGroup& group, const TestedDirectory& directory, DirectoryFault fault,
                                  Seconds timeout) {
  const DirectoryState& state = directory.state;
  const auto format_quota_suffix = [](const Capacity& capacity) { return capacity.is_quota ? " in the quota" : ""; };
  std::vector<std::string> facts;
  if (state.has_timed_out) facts.push_back("no response in " + format_duration(timeout));
  if (state.error) facts.push_back(fmt::format("{}: {}", state.error->operation, std::strerror(state.error->number)));
  if (state.missing_level_count > 0) facts.push_back("its nearest existing parent is " + state.resolved_path);
  if (!state.mount.point.empty()) facts.push_back("the mount is " + format_mount_description(state.mount));
  if (const auto& inodes = state.space.inodes;
      inodes && (fault == DirectoryFault::no_inodes || fault == DirectoryFault::few_inodes)) {
    facts.push_back(fmt::format("{} of {} inodes are free{}", format_integer(inodes->available),
                                format_integer(inodes->total), format_quota_suffix(*inodes)));
  } else if (const auto& bytes = state.space.bytes) {
    facts.push_back(fmt::format("{} of {} is free{}", format_size(bytes->available), format_size(bytes->total),
                                format_quota_suffix(*bytes)));
  }
  if (fault == DirectoryFault::insufficient_space)
    facts.push_back(fmt::format("--output-dir requires {} there", format_size(sum_required_bytes(group, directory))));
  if (!state.test_file.empty()) facts.push_back("the test file " + state.test_file + " could not be removed");
  return fmt::format("{}: {}", group.host, fmt::join(facts, "; "));
}

/// Returns what to change on the host, if the directory is to stay where it is.
std::string format_repair_advice(const TestedDirectory& directory, DirectoryFault fault) {
  using enum DirectoryFault;
  const DirectoryState& state = directory.state;
  const std::string path = quote_shell_argument(directory.path);
  const std::string point = quote_shell_argument(state.mount.point);
  const std::string existing_path = state.resolved_path.empty() ? path : quote_shell_argument(state.resolved_path);
  switch (fault) {
    case unresponsive:
      return fmt::format("check the server of {} and remount it; if it is only slow, raise --timeout", point);
    case broken_mount:
    case wrong_data:
      return fmt::format("check the kernel log (dmesg) for the server or disk of {}, and remount it", point);
    case missing:
    case empty:
      if (directory.kind == DirectoryKind::data)
        return "mount the file system with the data on these hosts, copy the data there, or correct --data-dir";
      return state.error ? "create the directory that the path leads to, or mount its file system" : "mkdir -p " + path;
    case not_created:
      return fmt::format("mkdir -p {}  # unless the job creates it, or its file system is not mounted", path);
    case read_only:
      return fmt::format("mount {} read-write; the kernel log (dmesg) shows if an error made it read-only", point);
    case forbidden:
    case unreadable_entry:
      return fmt::format("give the job's user {} access (ls -ld {} shows the owner)",
                         directory.access >= DirectoryAccess::write ? "write" : "read", existing_path);
    case full:
    case over_quota:
    case no_inodes:
    case nearly_full:
    case few_inodes:
    case insufficient_space:
      return fmt::format("free space on the file system of {}, or raise its quota", point);
    case file_size_limit:
      return "ulimit -f unlimited";
    case task_limit:
      return "raise the limit on processes and threads (ulimit -u, or pids.max of the cgroup)";
    case noexec:
      return fmt::format("mount {} without noexec", point);
    case undeletable:
      return "allow deletion, which the replacement of a checkpoint or a cache entry needs, and delete the test file";
    default:
      return "correct the path";
  }
}

/// Returns the first alternative directory that is healthy on every host, and suits `kind`.
std::optional<std::string> select_alternative(DirectoryKind kind, const std::vector<StorageGroup>& alternatives) {
  if (alternatives.empty()) return std::nullopt;
  for (const TestedDirectory& candidate : alternatives.front().directories) {
    const auto is_suitable = [&](const StorageGroup& group) {
      const auto found = std::ranges::find(group.directories, candidate.path, &JobDirectory::path);
      if (found == group.directories.end() || classify_directory(group, *found) != DirectoryFault::none) return false;
      const Mount& mount = found->state.mount;
      // Inductor's cache is in the temporary directory by default.
      const bool holds_code = get_kind_info(kind).is_compile_cache || kind == DirectoryKind::temporary;
      if (holds_code) return !mount.is_noexec && !mount.is_network();
      // A small tmpfs is healthy, but cannot hold a model or a dataset.
      const std::optional<Capacity>& bytes = found->state.space.bytes;
      return !bytes || bytes->available >= GiB;
    };
    if (std::ranges::all_of(alternatives, is_suitable)) return candidate.path;
  }
  return std::nullopt;
}

class RelocationAdvisor {
 public:
  explicit RelocationAdvisor(const StorageFixContext& context) : context_{context} {}

  /// Returns a command that moves all `directories`, or a description if there is no alternative directory.
  std::string format_relocation(const DirectoryList& directories) {
    std::vector<std::string_view> variables;
    std::vector<std::string> assignments;
    for (const TestedDirectory* directory : directories) {
      variables.push_back(get_kind_info(directory->kind).variable);
      const auto [entry, is_new] = alternative_by_kind_.try_emplace(directory->kind);
      if (is_new) entry->second = select_alternative(directory->kind, context_.alternatives);
      if (!entry->second) continue;
      fs::path path = *entry->second;
      if (directory->kind != DirectoryKind::temporary)
        path /= fmt::format("{}-cache-{}", get_enum_name(directory->kind), context_.user_id);
      if (path == directory->path) path += "-new";
      assignments.push_back(fmt::format("{}={}", variables.back(), quote_shell_argument(path.native())));
    }
    if (assignments.size() < variables.size())
      return fmt::format("set {} to a writable directory on a local disk", fmt::join(variables, " and "));
    return fmt::format(
        "export {}{}", fmt::join(assignments, " "),
        context_.needs_forwarding ? fmt::format("  # and mpirun -x {}", fmt::join(variables, " -x ")) : "");
  }

 private:
  const StorageFixContext& context_;
  std::map<DirectoryKind, std::optional<std::string>> alternative_by_kind_;
};

std::string format_directory_fix(const DirectoryList& directories, DirectoryFault fault, RelocationAdvisor& advisor) {
  const TestedDirectory& first = *directories.front();
  std::string repair = format_repair_advice(first, fault);
  if (first.kind == DirectoryKind::data || fault == DirectoryFault::file_size_limit ||
      fault == DirectoryFault::task_limit || fault == DirectoryFault::not_created)
    return repair;
  if (first.kind == DirectoryKind::output) return repair + "; or choose another output directory";
  // An offline job cannot download its models to a new cache.
  if (first.access == DirectoryAccess::list) return repair;
  std::string fix = advisor.format_relocation(directories);
  if (!first.path.empty()) fix += "\n# or: " + repair;
  const bool has_model_cache = std::ranges::count(directories, DirectoryKind::hub, &JobDirectory::kind) != 0;
  if (has_model_cache && (fault == DirectoryFault::read_only || fault == DirectoryFault::forbidden))
    fix += "\n# if the Hub cache already has the job's models: export HF_HUB_OFFLINE=1";
  return fix;
}

/// The number of hosts on which a directory is tested, and on which it has no fault that stops the job.
struct HostTally {
  std::set<std::string_view> tested_hosts, faulty_hosts;

  /// A fault of a server or of the job's options affects all hosts, so only healthy peers show that a host is faulty.
  [[nodiscard]] bool confirms_host_fault(DirectoryFault fault, const Mount& mount) const {
    using enum DirectoryFault;
    // The writes of some hosts can succeed while a server runs out of space.
    const bool lacks_space = fault == full || fault == over_quota || fault == no_inodes || fault == insufficient_space;
    if (lacks_space && mount.is_network()) return false;
    const std::size_t healthy_count = tested_hosts.size() - faulty_hosts.size();
    return is_mount_fault(fault) ? healthy_count >= faulty_hosts.size() : healthy_count > faulty_hosts.size();
  }
};

/// Directories of one group with the same fault on the same mount, which have one cause.
struct FaultCluster {
  DirectoryFault fault;
  DirectoryList directories;
};

std::vector<FaultCluster> cluster_directory_faults(const StorageGroup& group, bool has_temporary_alternative) {
  std::vector<FaultCluster> clusters;
  bool is_temporary_faulty = false;
  bool uses_temporary_alternative = false;
  for (const TestedDirectory& directory : group.directories) {
    const DirectoryFault fault = classify_directory(group, directory);
    if (fault == DirectoryFault::none) continue;
    if (directory.kind == DirectoryKind::temporary) {
      is_temporary_faulty = true;
      // Python's tempfile skips a directory that it cannot write.
      uses_temporary_alternative =
          has_temporary_alternative && (fault == DirectoryFault::missing || directory.state.error.has_value());
    }
    // The default Inductor cache moves with the temporary directory.
    if (is_temporary_faulty && directory.kind == DirectoryKind::inductor && directory.variable.empty() &&
        (directory.use != DirectoryUse::required || uses_temporary_alternative))
      continue;
    const auto has_same_cause = [&](const FaultCluster& cluster) {
      const TestedDirectory& other = *cluster.directories.front();
      return cluster.fault == fault && get_directory_check(directory.kind) == CheckId{"storage.cache"} &&
             get_directory_check(other.kind) == CheckId{"storage.cache"} && other.access == directory.access &&
             other.state.mount.point == directory.state.mount.point;
    };
    auto cluster = std::ranges::find_if(clusters, has_same_cause);
    if (cluster == clusters.end()) cluster = clusters.insert(cluster, FaultCluster{fault});
    cluster->directories.push_back(&directory);
  }
  return clusters;
}

/// Returns a text that is equal on two hosts if the directory is the same one on a network file system.
std::string format_network_location(const TestedDirectory& directory) {
  const DirectoryState& state = directory.state;
  fs::path location = fs::path{state.mount.root} / fs::path{state.resolved_path}.lexically_relative(state.mount.point);
  const fs::path path = directory.path;
  for (auto name = std::prev(path.end(), state.missing_level_count); name != path.end(); ++name) location /= *name;
  return fmt::format("{} {}", state.mount.source, location.lexically_normal().native());
}

bool has_test_file(const TestedDirectory& directory) {
  const DirectoryState& state = directory.state;
  return !state.has_timed_out && !state.error && !state.has_wrong_data;
}

Findings evaluate_option_counts(const std::vector<StorageGroup>& groups, DirectoryKind kind, bool needs_forwarding) {
  RanksByValue ranks_by_count;
  std::size_t max_count = 0;
  for (const StorageGroup& group : groups) {
    const std::size_t count = group.select_directories(kind).size();
    ranks_by_count[std::to_string(count)].insert(group.ranks.begin(), group.ranks.end());
    max_count = std::max(max_count, count);
  }
  if (ranks_by_count.size() <= 1) return {};
  const std::string_view option = kind == DirectoryKind::output ? "--output-dir" : "--data-dir";
  const std::string_view variable = kind == DirectoryKind::output ? "GPUCHECK_OUTPUT_DIR" : "GPUCHECK_DATA_DIR";
  Finding finding{.check = get_directory_check(kind),
                  .severity = Severity::warn,
                  .cause = Cause::launcher_mismatch,
                  .summary = fmt::format("not tested, because these ranks lack a {} that others have", option),
                  .evidence = {"the number of directories is " + format_ranks_by_value(ranks_by_count)},
                  .fix = needs_forwarding ? fmt::format("mpirun -x {} ...  # or pass {} as an option", variable, option)
                                          : fmt::format("pass the same {} to every rank", option)};
  ranks_by_count.erase(std::to_string(max_count));
  for (auto& [count, ranks] : ranks_by_count) finding.ranks.merge(ranks);
  return {finding};
}

/// Groups that see the same writers' files have the same directory. The largest such set of groups is the reference.
Findings evaluate_output_sharing(const std::vector<StorageGroup>& groups, std::size_t output_index) {
  using Member = std::pair<const StorageGroup*, const TestedDirectory*>;
  std::map<std::set<int>, std::vector<Member>> members_by_view;
  std::size_t member_count = 0;
  for (const StorageGroup& group : groups) {
    const DirectoryList outputs = group.select_directories(DirectoryKind::output);
    if (output_index >= outputs.size() || !has_test_file(*outputs[output_index])) continue;
    members_by_view[outputs[output_index]->state.visible_writers].emplace_back(&group, outputs[output_index]);
    ++member_count;
  }
  if (members_by_view.size() <= 1) return {};
  // Groups that see no writer's file need not share a directory with each other.
  const auto reference = std::ranges::max_element(
      members_by_view, {}, [](const auto& entry) { return entry.first.empty() ? 0 : entry.second.size(); });
  const auto describe_member = [](const Member& member) {
    const auto& [group, directory] = member;
    return fmt::format("{} on {}: {} is on {}", format_rank_label({*group->ranks.begin()}), group->host,
                       directory->path, format_mount_description(directory->state.mount));
  };
  const Member& reference_member = reference->second.front();
  Finding finding{
      .check = "storage.output",
      .cause = Cause::storage,
      .summary = format_directory_label(*reference_member.second) + " is not the same directory on all hosts",
      .evidence = {fmt::format("these ranks do not see the same files there as {}",
                               format_rank_label({*reference_member.first->ranks.begin()})),
                   describe_member(reference_member)},
      .fix = "mount the shared file system on these hosts, or choose an output directory that all hosts share"};
  constexpr std::size_t max_evidence_count = 4;
  bool has_same_path = true;
  for (const auto& [view, members] : members_by_view) {
    if (view == reference->first) continue;
    for (const Member& member : members) {
      finding.ranks.insert(member.first->ranks.begin(), member.first->ranks.end());
      has_same_path &= member.second->path == reference_member.second->path;
      if (finding.evidence.size() < max_evidence_count) finding.evidence.push_back(describe_member(member));
    }
  }
  // The ranks of one host share even a local directory, so a majority needs several hosts.
  const bool spans_hosts = std::ranges::any_of(
      reference->second, [&](const Member& member) { return member.first->host != reference_member.first->host; });
  finding.confirmed = has_same_path && spans_hosts && 2 * reference->second.size() > member_count;
  return {finding};
}

}  // namespace

Findings evaluate_directories(const std::vector<StorageGroup>& groups, const StorageFixContext& context) {
  std::map<std::pair<DirectoryKind, std::string_view>, HostTally> tallies;
  for (const StorageGroup& group : groups) {
    for (const TestedDirectory& directory : group.directories) {
      HostTally& tally = tallies[{directory.kind, directory.path}];
      tally.tested_hosts.insert(group.host);
      const DirectoryFault fault = classify_directory(group, directory);
      if (fault != DirectoryFault::none && fault < DirectoryFault::nearly_full) tally.faulty_hosts.insert(group.host);
    }
  }
  RelocationAdvisor advisor{context};
  const bool has_temporary_alternative = select_alternative(DirectoryKind::temporary, context.alternatives).has_value();
  Findings findings;
  for (const StorageGroup& group : groups) {
    for (auto& [fault, directories] : cluster_directory_faults(group, has_temporary_alternative)) {
      const auto get_severity = [fault = fault](const TestedDirectory* directory) {
        return get_fault_severity(*directory, fault);
      };
      std::ranges::stable_sort(directories, std::greater{}, get_severity);
      const TestedDirectory& first = *directories.front();
      Finding finding{.check = get_directory_check(first.kind),
                      .severity = get_severity(&first),
                      .cause = Cause::storage,
                      .ranks = group.ranks,
                      .summary = format_directory_label(first) + " " + format_fault_predicate(first, fault),
                      .evidence = {format_fault_evidence(group, first, fault, context.timeout)},
                      .fix = format_directory_fix(directories, fault, advisor)};
      finding.confirmed = finding.severity == Severity::fail &&
                          tallies.at({first.kind, first.path}).confirms_host_fault(fault, first.state.mount);
      if (!first.variable.empty()) finding.evidence.push_back(first.variable + " selects this directory");
      for (const TestedDirectory* other : std::span{directories}.subspan(1))
        finding.evidence.push_back("the same applies to " + format_directory_label(*other));
      findings.push_back(std::move(finding));
    }
  }
  return merge_findings(std::move(findings));
}

Findings evaluate_shared_caches(const std::vector<StorageGroup>& groups, const StorageFixContext& context) {
  struct SharedCache {
    const TestedDirectory* directory = nullptr;
    std::set<std::string> hosts;
    RankSet ranks;
  };
  std::map<std::pair<DirectoryKind, std::string>, SharedCache> caches;
  for (const StorageGroup& group : groups) {
    for (const TestedDirectory& directory : group.directories) {
      if (!get_kind_info(directory.kind).is_compile_cache || !directory.state.mount.is_network() ||
          classify_directory(group, directory) != DirectoryFault::none)
        continue;
      SharedCache& cache = caches[{directory.kind, format_network_location(directory)}];
      if (cache.directory == nullptr) cache.directory = &directory;
      cache.hosts.insert(group.host);
      cache.ranks.insert(group.ranks.begin(), group.ranks.end());
    }
  }
  RelocationAdvisor advisor{context};
  Findings findings;
  for (auto& [key, cache] : caches) {
    const TestedDirectory& directory = *cache.directory;
    // Most clusters share the home directory, and a job that compiles nothing is not affected by that.
    const bool is_in_use = directory.use >= DirectoryUse::configured ||
                           (directory.use == DirectoryUse::installed && directory.state.has_entries);
    if (cache.hosts.size() < 2 || (directory.use == DirectoryUse::possible && !directory.state.has_entries)) continue;
    findings.push_back(
        {.check = "storage.shared-cache",
         .severity = is_in_use ? Severity::warn : Severity::note,
         .cause = Cause::storage,
         .ranks = std::move(cache.ranks),
         .summary = fmt::format("{} share {}", format_count(std::ssize(cache.hosts), "host"),
                                format_directory_label(directory)),
         .evidence = {"the mount is " + format_mount_description(directory.state.mount),
                      "hosts that compile at the same time replace each other's files, which can end in \"Stale file "
                      "handle\", a missing file or a wait for a lock"},
         .fix = advisor.format_relocation({&directory})});
  }
  return findings;
}

std::vector<std::set<int>> select_writer_ranks(const std::vector<StorageGroup>& groups) {
  std::vector<std::vector<int>> candidates;
  for (const StorageGroup& group : groups) {
    const DirectoryList outputs = group.select_directories(DirectoryKind::output);
    candidates.resize(std::max(candidates.size(), outputs.size()));
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      if (has_test_file(*outputs[index])) candidates[index].push_back(*group.ranks.begin());
    }
  }
  std::vector<std::set<int>> writer_ranks;
  for (const std::vector<int>& ranks : candidates) {
    writer_ranks.push_back(ranks.empty() ? std::set<int>{}
                                         : std::set<int>{ranks.front(), ranks[ranks.size() / 2], ranks.back()});
  }
  return writer_ranks;
}

Findings evaluate_directory_sharing(const std::vector<StorageGroup>& groups, const StorageFixContext& context) {
  Findings findings;
  const std::size_t output_count = select_writer_ranks(groups).size();
  for (std::size_t index = 0; index < output_count; ++index)
    std::ranges::move(evaluate_output_sharing(groups, index), std::back_inserter(findings));
  for (const DirectoryKind kind : {DirectoryKind::output, DirectoryKind::data})
    std::ranges::move(evaluate_option_counts(groups, kind, context.needs_forwarding), std::back_inserter(findings));
  return findings;
}

}  // namespace gpucheck
