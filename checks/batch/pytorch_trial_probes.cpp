#include "checks/batch/pytorch_trial_probes.hpp"

#include <sys/socket.h>

#include <csignal>

#include "base/child_process.hpp"
#include "base/usage_error.hpp"
#include "diagnosis/secrets.hpp"
#include "workload/pytorch/job_python.hpp"
#include "workload/pytorch/job_spec.hpp"

namespace gpucheck {
namespace {

void set_training_variables(Environment& environment, bool spans_hosts) {
  // A finding quotes the tail of the output, from which more verbose levels would displace the errors.
  environment["NCCL_DEBUG"] = "WARN";
  environment["TORCH_CPP_LOG_LEVEL"] = "ERROR";
  environment["PYTHONWARNINGS"] = "ignore";
  environment["NCCL_RAS_ENABLE"] = "0";          // NCCL's monitoring service listens on a fixed port.
  environment.erase("TORCH_DIST_INIT_BARRIER");  // The relayed store has no atomic counter.
  if (spans_hosts) return;
  environment["NCCL_SOCKET_IFNAME"] = "=lo";
  environment["GLOO_SOCKET_IFNAME"] = "lo";
}

/// Adds to the user's allocator settings, in the variable that PyTorch reads first.
void enable_expandable_segments(Environment& environment) {
  const bool uses_generic_name =
      environment.contains("PYTORCH_ALLOC_CONF") && !environment.contains("PYTORCH_CUDA_ALLOC_CONF");
  std::string& value = environment[uses_generic_name ? "PYTORCH_ALLOC_CONF" : "PYTORCH_CUDA_ALLOC_CONF"];
  value += value.empty() ? "expandable_segments:True" : ",expandable_segments:True";
}

/// Throws UsageError if this rank has no suitable Python.
Command make_training_command(const Settings& settings, bool spans_hosts, int socket) {
  Command command = make_module_command(find_job_python(settings.libraries.program), "confirm_training");
  command.arguments.push_back(std::to_string(socket));
  command.inherited_descriptor = socket;
  set_training_variables(command.environment, spans_hosts);
  if (settings.batch.allocator.has_expandable_segments) enable_expandable_segments(command.environment);
  return command;
}

/// Adds to `request` what the rank's own command line specifies.
Json make_python_request(Worker& worker, const PytorchTrialRequest& request) {
  const BatchRequest& batch = worker.settings.batch;
  Json json = request;
  json["spec"] = Json(make_job_spec(batch, batch.workload));
  json["optimizer"] = batch.workload.training_config.optimizer;
  json["sharding"] = batch.workload.training_config.sharding;
  json["discards_outputs"] = batch.discards_outputs;
  json["rank"] = worker.placement.rank;
  json["rank_count"] = worker.placement.size;
  json["ranks_per_gpu"] = worker.settings.ranks_per_gpu;
  if (worker.settings.device == DeviceKind::cuda) json["gpu_index"] = worker.get_gpu_info().ordinal;
  return json;
}

class TrainingProcess {
 public:
  TrainingProcess(Worker& worker, const PytorchTrialRequest& request) {
    std::array<int, 2> sockets{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0)
      throw std::system_error{errno, std::generic_category(), "opening a socket"};
    socket_ = FileDescriptor{sockets[0]};
    const FileDescriptor child_socket{sockets[1]};
    unsent_text_ = to_json_text(make_python_request(worker, request)) + "\n";
    try {
      python_.emplace(make_training_command(worker.settings, request.spans_hosts, child_socket.get()));
    } catch (const UsageError& error) {
      status_ = {.state = TrainingState::unsupported, .message = error.what()};
    }
  }

  TrainingStatus poll_status(const StoreEntries& new_entries) {
    constexpr Seconds poll_duration{0.1};
    begin_step(status_.phase, TimeoutClass::steady_state);
    if (!new_entries.empty()) unsent_text_ += to_json_text(new_entries) + "\n";
    if (python_) {
      const std::optional<ExitStatus> exit_status = python_->wait_for_exit(poll_duration);
      exchange_messages();
      read_output();
      if (exit_status && status_.state == TrainingState::running) {
        status_.state = TrainingState::crashed;
        status_.message = exit_status->format_description();
      }
    }
    return mask_status();
  }

  void stop_process() {
    constexpr Seconds exit_timeout{15};
    if (!python_) return;
    python_->send_signal(SIGKILL);
    if (!python_->wait_for_exit(exit_timeout)) {
      throw std::runtime_error{
          fmt::format("Python (process {}) survives SIGKILL: it is stuck in the driver", python_->get_pid())};
    }
  }

 private:
  /// Never blocks, so that the worker still responds if the process hangs.
  void exchange_messages() {
    const ssize_t sent_bytes =
        ::send(socket_.get(), unsent_text_.data(), unsent_text_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent_bytes > 0) unsent_text_.erase(0, sent_bytes);
    std::array<char, 4 * KiB> block{};
    for (ssize_t count = 0; (count = ::recv(socket_.get(), block.data(), block.size(), MSG_DONTWAIT)) > 0;)
      received_text_.append(block.data(), count);
    for (std::size_t end = 0; (end = received_text_.find('\n')) != std::string::npos;
         received_text_.erase(0, end + 1)) {
      status_ = Json::parse(received_text_.substr(0, end)).get<TrainingStatus>();
      status_time_ = Clock::now();
    }
  }

  void read_output() {
    constexpr std::size_t max_output_bytes = 16 * KiB;
    python_->read_output(output_);
    if (output_.size() > max_output_bytes)
      get_process_secrets().erase_prefix(output_, output_.size() - max_output_bytes);
  }

  /// Masks here, because the leader does not have this host's secrets.
  [[nodiscard]] TrainingStatus mask_status() const {
    constexpr std::size_t max_message_bytes = 1000;
    TrainingStatus status = status_;
    status.status_age_seconds = get_elapsed_time(status_time_).count();
    status.message = make_excerpt(get_process_secrets().mask_text(status.message), max_message_bytes);
    if (status.state == TrainingState::error || status.state == TrainingState::crashed)
      status.output_tail = get_process_secrets().mask_text(output_);
    return status;
  }

  FileDescriptor socket_;
  std::optional<ChildProcess> python_;  // Empty if the rank has no suitable Python.
  std::string unsent_text_, received_text_, output_;
  TrainingStatus status_;
  Clock::time_point status_time_ = Clock::now();
};

Empty start_training(Worker& worker, const PytorchTrialRequest& request) {
  begin_step("starting Python", TimeoutClass::startup);
  worker.get_state<std::unique_ptr<TrainingProcess>>() = std::make_unique<TrainingProcess>(worker, request);
  return {};
}

TrainingStatus poll_training(Worker& worker, const StoreEntries& new_entries) {
  const auto& process = worker.get_state<std::unique_ptr<TrainingProcess>>();
  if (!process) throw std::logic_error{"the worker has no training process; run batch.start-pytorch first"};
  return process->poll_status(new_entries);
}

Empty stop_training(Worker& worker, const Empty&) {
  begin_step("stopping Python", TimeoutClass::startup);
  if (const auto process = std::move(worker.get_state<std::unique_ptr<TrainingProcess>>())) process->stop_process();
  return {};
}

}  // namespace

const Probe<PytorchTrialRequest, Empty> start_training_probe{"batch.start-pytorch", start_training};
const Probe<StoreEntries, TrainingStatus> poll_training_probe{"batch.poll-pytorch", poll_training};
const Probe<Empty, Empty> stop_training_probe{"batch.stop-pytorch", stop_training};

}  // namespace gpucheck
