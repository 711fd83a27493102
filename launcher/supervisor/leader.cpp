#include "launcher/supervisor/leader.hpp"

#include "checks/devices/binding.hpp"
#include "checks/launch/evaluate_launch.hpp"

namespace gpucheck {
namespace {

// After one rank fails, the time that the others have to report their own failures, which may be the cause.
constexpr Seconds group_grace_period{0.3};
constexpr Seconds mpi_grace_period{2};
// After a usage error, how long the leader waits for further ranks, so that they receive the exit status.
constexpr Seconds usage_error_grace_period{10};

}  // namespace

Leader::Leader(EventLoop& loop, Supervisor& supervisor, const Launch& launch, const Settings& settings,
               Reporter* reporter)
    : loop_{loop},
      supervisor_{supervisor},
      launch_{launch},
      settings_{settings},
      reporter_{reporter},
      job_info_{
          .launcher = launch.launcher_name, .launcher_kind = launch.kind, .mpi_use = get_mpi_use(launch, settings)},
      tick_subscription_{loop.subscribe_to_ticks([this] { handle_tick(); })} {
  for (int rank = 0; rank < launch.placement.size; ++rank) job_info_.rank_infos.push_back({.rank = rank});
}

void Leader::gather_ranks() {
  supervisor_.join_job([this](SupervisorMessage message) { handle_message(std::move(message)); });
  loop_.process_events_until([this] { return state_ == LeaderState::stopped || is_gathering_complete(); });
  if (state_ == LeaderState::gathering) state_ = LeaderState::idle;
  job_info_.missing_rank_hint = get_missing_rank_hint();
  if (!usage_error_ && progress_.joined_count == get_rank_count()) {
    if (launch_.local_placement != LocalPlacement::rank_and_size) assign_local_placements();
    if (settings_.device == DeviceKind::cuda) multiply_ranks(count_ranks_per_process());
  }
  job_info_.leader_interfaces = list_running_interfaces();
  job_info_.join_time = loop_.get_time();
}

bool Leader::is_gathering_complete() const {
  const auto& [joined_count, mpi_response_count, has_mpi_failure, last_message_time] = progress_;
  const Seconds idle_time = loop_.get_time() - last_message_time;
  const bool needs_mpi = job_info_.mpi_use != MpiUse::none && (!usage_error_ || launch_.spans_hosts());
  if (joined_count == get_rank_count() && (!needs_mpi || mpi_response_count == get_rank_count())) return true;
  if (usage_error_ && idle_time > usage_error_grace_period) return true;
  if (has_mpi_failure) {
    const bool can_others_join = launch_.discovery != Discovery::mpi && joined_count < get_rank_count();
    const bool has_host_responded = mpi_response_count == joined_count && joined_count >= launch_.placement.local_size;
    if (!can_others_join && (has_host_responded || idle_time > mpi_grace_period)) return true;
  }
  // Each MPI child has its own timeout, which is extended while it makes progress.
  const bool is_mpi_initializing = needs_mpi && mpi_response_count < joined_count && !has_mpi_failure;
  return !is_mpi_initializing && idle_time > supervisor_.get_timeouts().get_step_timeout(TimeoutClass::startup);
}

std::optional<MissingRankHint> Leader::get_missing_rank_hint() const {
  if (supervisor_.has_rejected_client()) return MissingRankHint::token_rejected;
  if (!launch_.spans_hosts()) return std::nullopt;
  if (launch_.has_loopback_leader) return MissingRankHint::loopback_address;
  if (launch_.discovery == Discovery::token_file) return MissingRankHint::needs_shared_home;
  return std::nullopt;
}

void Leader::assign_local_placements() {
  std::map<std::string, int> process_counts;
  for (RankInfo& process : job_info_.rank_infos) {
    const int index_on_host = process_counts[process.host]++;
    if (launch_.local_placement == LocalPlacement::unknown) process.local_rank = index_on_host;
  }
  for (const RankInfo& process : job_info_.rank_infos)
    supervisor_.assign_local_placement(process.rank, process.local_rank, process_counts.at(process.host));
}

bool Leader::has_one_process_per_host() const {
  if (launch_.kind == LauncherKind::none) return true;
  return launch_.local_placement == LocalPlacement::unknown &&
         std::ssize(job_info_.get_hosts(get_all_ranks())) == get_rank_count();
}

int Leader::count_ranks_per_process() {
  if (!has_one_process_per_host()) return settings_.gpus_per_process.value_or(1);
  int gpu_count = settings_.gpus_per_process.value_or(settings_.gpu_ids.size());
  if (gpu_count == 0 && settings_.uses_devices()) {
    try {
      const ProbeResults<int> counts = count_gpus_probe.run_on_all_ranks(*this);
      // Use the maximum, so that a host that has lost a GPU fails.
      for (const auto& [rank, host_gpu_count] : counts.results) gpu_count = std::max(gpu_count, host_gpu_count);
      // A driver error recurs in the devices stage. A hang or a crash is kept, to avoid a second timeout.
      if (get_rank_count() == 1 && !counts.failures.empty() && counts.failures[0].status != ProbeStatus::error)
        deferred_failure_ = counts.failures[0];
    } catch (const RunStopped&) {
      return 1;
    }
  }
  return std::max(1, gpu_count * settings_.ranks_per_gpu);
}

void Leader::multiply_ranks(int factor) {
  if (factor == 1) return;
  for (const RankInfo& process : std::exchange(job_info_.rank_infos, {})) {
    for (int offset = 0; offset < factor; ++offset) {
      job_info_.rank_infos.push_back(
          {process.rank * factor + offset, process.host, process.local_rank * factor + offset, process.version});
    }
  }
  supervisor_.multiply_ranks(factor);
}

void Leader::handle_message(SupervisorMessage message) {
  if (auto* const join = std::get_if<JoinMessage>(&message)) {
    handle_join(std::move(*join));
  } else if (auto* const mpi = std::get_if<MpiResponseMessage>(&message)) {
    handle_mpi_response(std::move(mpi->response));
  } else if (auto* const probe = std::get_if<ProbeResponseMessage>(&message)) {
    if (probe->request_id == active_.id) handle_probe_response(std::move(probe->response));
  } else if (auto* const batch = std::get_if<ResponseBatchMessage>(&message)) {
    if (batch->request_id != active_.id) return;
    for (ProbeResponse& response : batch->responses) handle_probe_response(std::move(response));
  } else if (const auto* const lost = std::get_if<RanksLostMessage>(&message)) {
    handle_lost_ranks(*lost);
  } else if (const auto* const launcher_exit = std::get_if<LauncherExitMessage>(&message)) {
    stop_run({.check = "launch.incomplete",
              .summary = "incomplete: interrupted by the exit of the launcher on " + launcher_exit->host,
              .fix = "run gpucheck again; if the launcher was not stopped on purpose, check that host's kernel log"});
  } else if (const auto* const interruption = std::get_if<SignalMessage>(&message)) {
    const int number = interruption->signal_number;
    stop_run(
        {.check = "launch.incomplete",
         .summary = fmt::format("incomplete: interrupted by signal {} ({})", number, ::strsignal(number)),
         .fix = "run gpucheck again; if it was not stopped on purpose, check the launcher's output for the cause"});
  }
}

void Leader::handle_join(JoinMessage join) {
  const int rank = join.rank_info.rank;
  if (!usage_error_ && join.usage_error) {
    usage_error_ =
        rank == 0 ? *join.usage_error : fmt::format("rank {} on {}: {}", rank, join.rank_info.host, *join.usage_error);
  }
  job_info_.rank_infos.at(rank) = std::move(join.rank_info);
  ++progress_.joined_count;
  progress_.last_message_time = loop_.get_time();
}

void Leader::handle_mpi_response(ProbeResponse response) {
  const int rank = response.rank;
  if (rank < 0 || rank >= get_rank_count()) return;
  ++progress_.mpi_response_count;
  progress_.last_message_time = loop_.get_time();
  progress_.has_mpi_failure |= !has_joined_mpi(response, get_rank_count());
  job_info_.rank_infos[rank].mpi = std::move(response);
}

void Leader::handle_probe_response(ProbeResponse response) {
  const auto pending = active_.pending_ranks.find(response.rank);
  if (pending == active_.pending_ranks.end()) return;
  if (active_.request->options.is_synchronized && response.status != ProbeStatus::ok)
    active_.cancel_deadlines.try_emplace(pending->second, loop_.get_time() + group_grace_period);
  active_.pending_ranks.erase(pending);
  active_.on_response(std::move(response));
}

void Leader::handle_lost_ranks(const RanksLostMessage& message) {
  // Print immediately, because a launcher that has lost a process may kill this one before it writes the report.
  if (state_ != LeaderState::stopped && !supervisor_.is_shutting_down())
    write_all_bytes(STDERR_FILENO, fmt::format("gpucheck: lost {}\n", format_rank_label(message.ranks)));
  stop_run({.check = "launch.lost",
            .ranks = message.ranks,
            .summary = "lost during the run",
            .evidence = {"gpucheck's supervisor process " + message.description},
            .fix = "check that host's kernel log and the scheduler's log for a kill, a reboot or a network failure"});
}

void Leader::stop_run(Finding reason) {
  if (std::exchange(state_, LeaderState::stopped) != LeaderState::stopped) stop_reason_ = std::move(reason);
}

void Leader::handle_tick() {
  check_limits();
  if (state_ == LeaderState::running_probe) cancel_failed_groups(loop_.get_time());
  if (reporter_ != nullptr && (state_ == LeaderState::gathering || state_ == LeaderState::running_probe)) {
    const std::string step = supervisor_.get_current_step();
    reporter_->show_progress(step.empty() ? "waiting for other ranks" : step, loop_.get_time() - active_.start_time);
  }
}

void Leader::check_limits() {
  if (supervisor_.has_exceeded_connection_limit()) {
    stop_run({.check = "launch.incomplete",
              .summary = "incomplete: rank 0's open file limit is too low for a connection to every host",
              .evidence = {fmt::format("its hard limit is {}, and {} of {} ranks had joined", get_open_file_limit(),
                                       progress_.joined_count, get_rank_count())},
              .fix = "raise ulimit -Hn, or LimitNOFILE for the scheduler's daemon, to the host count plus 512"});
  }
  if (settings_.time_limit && loop_.get_time() > *settings_.time_limit) {
    stop_run(
        {.check = "launch.incomplete",
         .summary = fmt::format("incomplete: the time limit of {} expired", format_duration(*settings_.time_limit)),
         .fix = "raise --time-limit, or omit stages with --skip"});
  }
}

void Leader::cancel_failed_groups(Seconds cutoff_time) {
  for (auto& [group_index, deadline] : active_.cancel_deadlines) {
    if (deadline > cutoff_time) continue;
    deadline = Seconds::max();
    supervisor_.cancel_probe(active_.request->groups[group_index].ranks);
  }
}

void Leader::run_request(const GroupedProbeRequest& request, const std::function<void(ProbeResponse)>& on_response) {
  if (state_ == LeaderState::stopped) throw RunStopped{*stop_reason_};
  if (deferred_failure_) return on_response(*std::exchange(deferred_failure_, std::nullopt));

  std::exception_ptr deferred_exception;  // Rethrown after the request has completed.
  state_ = LeaderState::running_probe;
  const Seconds start_time = request.probe == active_.probe ? active_.start_time : loop_.get_time();
  active_ = {.id = active_.id + 1, .request = &request, .probe = request.probe, .start_time = start_time};
  active_.on_response = [&](ProbeResponse response) {
    try {
      on_response(std::move(response));
    } catch (const std::exception&) {
      deferred_exception = std::current_exception();
    }
  };
  for (std::size_t group_index = 0; group_index < request.groups.size(); ++group_index) {
    for (const int rank : request.groups[group_index].ranks) active_.pending_ranks[rank] = group_index;
  }
  try {
    supervisor_.dispatch_probe(active_.id, request);
    // This wait is bounded: each supervisor enforces its ranks' timeouts, and a heartbeat timeout stops the run.
    loop_.process_events_until([this] { return state_ == LeaderState::stopped || active_.pending_ranks.empty(); });
  } catch (const std::exception&) {
    deferred_exception = std::current_exception();
  }
  active_.pending_ranks.clear();  // Late responses are ignored.

  if (state_ == LeaderState::stopped) {
    if (const std::string step = supervisor_.get_current_step(); !step.empty())
      stop_reason_->evidence.push_back("rank 0 was " + step);
    throw RunStopped{*stop_reason_};
  }
  state_ = LeaderState::idle;
  // Ranks that succeeded are cancelled with their group, because their communicator has lost its peers.
  cancel_failed_groups(loop_.get_time() + group_grace_period);
  if (deferred_exception) std::rethrow_exception(deferred_exception);
}

}  // namespace gpucheck
