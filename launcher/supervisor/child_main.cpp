#include "launcher/supervisor/child_main.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <cstdio>
#include <mutex>

#include "base/files.hpp"
#include "base/progress.hpp"
#include "checks/framework/probe.hpp"
#include "checks/libraries/vendor_libraries.hpp"
#include "checks/storage/storage_helper.hpp"
#include "collectives/mpi_session.hpp"
#include "launcher/launch.hpp"
#include "launcher/pmi/pmi_socket.hpp"
#include "launcher/supervisor/child_protocol.hpp"

namespace gpucheck {
namespace {

constexpr std::string_view worker_flag = "--internal-worker";
constexpr std::string_view mpi_child_flag = "--internal-mpi";

class SupervisorSocket {
 public:
  explicit SupervisorSocket(int socket) : socket_{socket}, input_{::fdopen(socket, "r")} {
    ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  }

  /// Returns nothing once the supervisor has closed the socket.
  std::optional<Json> receive_request() {
    if (::getline(&line_, &capacity_, input_) <= 0) return std::nullopt;
    return Json::parse(line_);
  }

  /// Any thread may call this.
  void send_message(ChildMessage message) const {
    const std::string line = to_json_text(encode_child_message(std::move(message))) + "\n";
    const std::lock_guard lock{send_mutex_};
    write_all_bytes(socket_, line);
  }

  /// Sends the result of `handler`, or the exception that it throws.
  void send_handler_result(const std::function<Json()>& handler) const {
    ChildMessage reply;
    try {
      reply = ChildResult{.result = handler()};
    } catch (const std::bad_alloc&) {
      reply = ChildError{"std::bad_alloc: Cannot allocate memory"};
    } catch (const std::exception& error) {
      reply = ChildError{error.what(), classify_error(error)};
    }
    std::fflush(nullptr);
    send_message(std::move(reply));
  }

 private:
  int socket_;
  mutable std::mutex send_mutex_;
  std::FILE* input_;
  char* line_ = nullptr;
  std::size_t capacity_ = 0;
};

void serve_probes(SupervisorSocket& supervisor, Worker& worker) {
  while (const auto request = supervisor.receive_request()) {
    supervisor.send_handler_result([&] {
      const std::string name = request->at("probe");
      begin_step("running the probe " + name, TimeoutClass::startup);
      worker.placement = request->at("placement");
      if (uses_vendor_libraries(name)) open_program_libraries(worker);
      return get_probe_registry().at(name)(worker, request->at("arguments"));
    });
  }
}

std::function<void(std::string_view)> make_address_handler(const SupervisorSocket& supervisor) {
  return [&supervisor](std::string_view text) {
    if (Json::accept(text)) supervisor.send_message(ChildLeaderAddress{.connection_info = Json::parse(text)});
  };
}

/// MPICH connects the hosts within MPI_Init. If that fails, the unreachable host can be identified only if the others
/// already have the leader's address, so it is broadcast through PMI.
std::optional<PmiBroadcast> make_pmi_broadcast(const Launch& launch, const Environment& environment,
                                               const Json& connection_info, const SupervisorSocket& supervisor) {
  const bool is_intel_mpi = environment.contains("I_MPI_HYDRA_UUID") || environment.contains("I_MPI_MPIRUN");
  if (launch.kind != LauncherKind::hydra || is_intel_mpi || !launch.spans_hosts() || launch.placement.local_rank != 0)
    return std::nullopt;
  if (launch.placement.rank == 0) return PmiBroadcast{to_json_text(connection_info)};
  return PmiBroadcast{make_address_handler(supervisor)};
}

/// Returns the session if MPI_Init returned.
std::optional<MpiSession> join_mpi_job(SupervisorSocket& supervisor) {
  std::optional<MpiSession> mpi;
  const auto connection_info = supervisor.receive_request();
  if (!connection_info) return mpi;
  supervisor.send_handler_result([&] {
    const Environment environment = get_process_environment();
    begin_step("loading its library", TimeoutClass::startup);
    const Launch launch = detect_launch(environment);
    intercept_pmi_abort(make_pmi_broadcast(launch, environment, *connection_info, supervisor));
    mpi.emplace(list_mpi_libraries(launch.mpi_family.value(), environment));
    begin_step("sending its first message", TimeoutClass::startup, StepKind::first_mpi_message);
    // Forward the leader's address immediately, so that this host can report even if MPI then hangs.
    const bool connects_to_leader = mpi->get_rank() != 0 && launch.placement.local_rank == 0;
    mpi->broadcast_text(to_json_text(*connection_info),
                        connects_to_leader ? make_address_handler(supervisor) : nullptr);
    mpi->run_barrier();
    return MpiWorld{mpi->get_library_path(), mpi->get_version(), mpi->get_rank(), mpi->get_size()};
  });
  return mpi;
}

void serve_supervisor(SupervisorSocket& supervisor, bool is_mpi_child, const std::vector<std::string>& arguments,
                      const SettingsParser& parse_settings) {
  Settings settings;
  try {
    settings = parse_settings(arguments);
  } catch (const UsageError&) {
    // The MPI child continues, because other hosts can receive the usage error only after MPI has connected them.
    if (!is_mpi_child) throw;
  }
  // The worker is never destroyed, because releasing a hung device or communicator would hang too.
  Worker& worker = *new Worker{settings};
  const bool uses_cuda = worker.settings.device == DeviceKind::cuda;
  if (!is_mpi_child) {
    if (uses_cuda && worker.settings.uses_devices()) worker.start_driver();
    return serve_probes(supervisor, worker);
  }
  std::optional<MpiSession> mpi = join_mpi_job(supervisor);
  if (!mpi) return;
  worker.mpi = &*mpi;
  if (!uses_cuda) serve_probes(supervisor, worker);
  mpi->finalize_mpi();
}

}  // namespace

std::vector<std::string> make_child_command(ChildRole role, int socket, const std::vector<std::string>& arguments) {
  std::vector<std::string> command{get_executable_path(),
                                   std::string{role == ChildRole::mpi ? mpi_child_flag : worker_flag},
                                   std::to_string(socket)};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

bool is_child_command(const std::vector<std::string>& arguments) {
  return arguments.size() > 3 &&
         (arguments[1] == worker_flag || arguments[1] == mpi_child_flag || arguments[1] == storage_helper_flag);
}

void run_child(const std::vector<std::string>& arguments, const SettingsParser& parse_settings) {
  const rlimit no_core_file{};
  ::setrlimit(RLIMIT_CORE, &no_core_file);
  if (arguments[1] == storage_helper_flag) run_storage_helper(arguments);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  int status = 0;
  try {
    // The socket is never destroyed, because the thread that reports Xids runs until the process exits.
    SupervisorSocket& supervisor = *new SupervisorSocket{std::stoi(arguments[2])};
    set_step_listener([&supervisor](std::string_view description, TimeoutClass timeout_class, StepKind kind) {
      supervisor.send_message(ChildStep{std::string{description}, timeout_class, kind});
    });
    set_xid_listener([&supervisor](int xid) { supervisor.send_message(ChildXid{xid}); });
    serve_supervisor(supervisor, arguments[1] == mpi_child_flag, {arguments.begin() + 3, arguments.end()},
                     parse_settings);
  } catch (const std::exception& error) {
    std::puts(error.what());
    status = 1;
  }
  std::fflush(nullptr);
  ::_exit(status);
}

}  // namespace gpucheck
