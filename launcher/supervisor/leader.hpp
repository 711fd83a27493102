// Rank 0's control of the job: it gathers the ranks, and then executes the probes of the stages.
#pragma once

#include "checks/framework/probe_executor.hpp"
#include "launcher/supervisor/supervisor.hpp"

namespace gpucheck {

/// Every state changes to `stopped` on a signal, a lost supervisor or launcher, the time limit or the open file limit.
enum class LeaderState {
  gathering,      // Initial. -> idle when all ranks have joined and initialized MPI, or cannot be expected to.
  idle,           // A stage evaluates results. -> running_probe when it requests a probe.
  running_probe,  // -> idle when all requested ranks have responded.
  stopped,        // Final. Each request throws RunStopped.
};

class Leader final : public ProbeExecutor {
 public:
  Leader(EventLoop& loop, Supervisor& supervisor, const Launch& launch, const Settings& settings, Reporter* reporter);

  /// Waits until every rank has joined and MPI is initialized, or until that fails or times out. Without a launcher,
  /// or with one that starts one process for each host, it then creates a rank for each GPU.
  void gather_ranks();
  /// Returns the first usage error that any rank reported.
  [[nodiscard]] const std::optional<std::string>& get_usage_error() const { return usage_error_; }
  /// Has a value in the state `stopped`.
  [[nodiscard]] const std::optional<Finding>& get_stop_reason() const { return stop_reason_; }

  [[nodiscard]] const JobInfo& get_job_info() const override { return job_info_; }
  void run_request(const GroupedProbeRequest& request, const std::function<void(ProbeResponse)>& on_response) override;
  void print_progress(std::string_view message) override { reporter_->show_message(message); }
  void print_text(std::string_view text) override { reporter_->show_text(text); }

 private:
  struct GatherProgress {
    int joined_count = 0;
    int mpi_response_count = 0;
    bool has_mpi_failure = false;
    Seconds last_message_time{};
  };

  /// The request of the state `running_probe`.
  struct ActiveRequest {
    int id = 0;
    const GroupedProbeRequest* request = nullptr;
    std::string probe;     // Outlives `request`.
    Seconds start_time{};  // Of the first consecutive request for `probe`, which a stage may use to poll.
    ResponseHandler on_response;
    std::map<int, std::size_t> pending_ranks;         // The group index of each rank that has not responded.
    std::map<std::size_t, Seconds> cancel_deadlines;  // By group index. Seconds::max() once the group is cancelled.
  };

  void handle_message(SupervisorMessage message);
  void handle_join(JoinMessage join);
  void handle_mpi_response(ProbeResponse response);
  void handle_probe_response(ProbeResponse response);
  void handle_lost_ranks(const RanksLostMessage& message);
  void handle_tick();
  void check_limits();
  /// Cancels the groups whose deadline is at or before `cutoff_time`.
  void cancel_failed_groups(Seconds cutoff_time);
  void stop_run(Finding reason);
  [[nodiscard]] bool is_gathering_complete() const;
  void assign_local_placements();
  [[nodiscard]] std::optional<MissingRankHint> get_missing_rank_hint() const;
  [[nodiscard]] bool has_one_process_per_host() const;
  [[nodiscard]] int count_ranks_per_process();
  void multiply_ranks(int factor);

  EventLoop& loop_;
  Supervisor& supervisor_;
  const Launch& launch_;
  const Settings& settings_;
  Reporter* reporter_;  // Null after a usage error.

  LeaderState state_ = LeaderState::gathering;
  JobInfo job_info_;
  GatherProgress progress_;
  ActiveRequest active_;
  std::optional<std::string> usage_error_;
  std::optional<Finding> stop_reason_;
  std::optional<ProbeResponse> deferred_failure_;  // From counting the GPUs; the response to the first stage's probe.
  Subscription tick_subscription_;
};

}  // namespace gpucheck
