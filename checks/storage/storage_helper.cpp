// The helper's standard input is a socket to the worker. The helper sends a line [index, state] whenever a directory's
// state changes. The worker sends at most one line, with the writer ranks, and then shuts down its side for writing.
// Paths travel as arguments, because JSON cannot hold one that is not UTF-8.
#include "checks/storage/storage_helper.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <future>
#include <iostream>
#include <mutex>

#include "base/progress.hpp"
#include "base/text.hpp"
#include "system/system_file.hpp"

namespace gpucheck {
namespace {

struct HelperConfig {
  std::uint64_t run_id = 0;
  int rank = 0;
  double visibility_timeout_seconds = 0;
  std::vector<DirectoryAccess> accesses;
};
GPUCHECK_JSON(HelperConfig, run_id, rank, visibility_timeout_seconds, accesses)

using WriterRanks = std::vector<std::set<int>>;

constexpr std::size_t first_path_index = 3;

void send_directory_state(std::size_t index, const DirectoryState& state) {
  static std::mutex mutex;
  const std::string line = to_json_text(Json::array({index, state})) + "\n";
  const std::lock_guard lock{mutex};
  write_all_bytes(STDIN_FILENO, line);
}

[[noreturn]] void serve_storage_worker(const std::vector<std::string>& arguments) {
  // A launcher or a scheduler signals every process of the job. This one exits after its worker.
  for (const int signal_number : {SIGHUP, SIGINT, SIGTERM}) std::signal(signal_number, SIG_IGN);
  // A launcher waits until its descriptors are closed, which a blocked thread would prevent.
  for (const fs::path& entry : list_system_directory("/proc/self/fd")) {
    const int descriptor = parse_number<int>(entry.filename().string()).value_or(-1);
    if (descriptor > STDERR_FILENO) ::close(descriptor);
  }
  const auto config = Json::parse(arguments.at(2)).get<HelperConfig>();
  const std::vector<Mount> mounts = read_mounts("/");
  std::promise<WriterRanks> writers_promise;
  std::promise<void> release_promise;
  const auto test_directory = [&, writers = writers_promise.get_future().share(),
                               release = release_promise.get_future().share()](std::size_t index, int output_index) {
    const bool is_output = config.accesses[index] == DirectoryAccess::write_durably;
    // Only the index among the output directories is the same on all ranks.
    const TestFileId file_id{config.run_id, config.rank, is_output ? output_index : -1 - static_cast<int>(index)};
    DirectoryInspector inspector{arguments.at(first_path_index + index), config.accesses[index], file_id, mounts,
                                 [index](const DirectoryState& state) { send_directory_state(index, state); }};
    inspector.inspect_directory();
    if (is_output) {
      if (output_index < std::ssize(writers.get()))
        inspector.find_test_files(writers.get()[output_index], Seconds{config.visibility_timeout_seconds}, release);
      release.wait();
    }
    inspector.remove_test_file();
  };

  std::vector<std::future<void>> threads;
  int output_count = 0;
  for (std::size_t index = 0; index < config.accesses.size(); ++index) {
    try {
      threads.push_back(std::async(std::launch::async, test_directory, index, output_count));
    } catch (const std::system_error& error) {
      send_directory_state(
          index, {.phase = InspectionPhase::cleaned_up, .error = FileError{error.code().value(), "starting a thread"}});
    }
    if (config.accesses[index] == DirectoryAccess::write_durably) ++output_count;
  }

  std::string line;
  const bool has_request = std::getline(std::cin, line) && !std::cin.eof();
  writers_promise.set_value(has_request ? Json::parse(line).get<WriterRanks>() : WriterRanks{});
  std::getline(std::cin, line);
  release_promise.set_value();

  // The worker kills this process when all directories are cleaned up. Otherwise the socket reports POLLHUP.
  constexpr Seconds cleanup_timeout{10};
  pollfd worker_socket{.fd = STDIN_FILENO};
  TEMP_FAILURE_RETRY(::poll(&worker_socket, 1, -1));
  const auto deadline = Clock::now() + cleanup_timeout;
  for (const std::future<void>& thread : threads) thread.wait_until(deadline);
  ::_exit(EXIT_SUCCESS);
}

/// Unlike ChildProcess, this does not fork a process whose other threads are in the driver, and the helper is not
/// killed with its parent. It has its own process group, because the worker's is killed as a whole.
pid_t spawn_storage_helper(const std::vector<std::string>& arguments, int socket) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_USEVFORK);
  pid_t pid = -1;
  const int error = ::posix_spawn(&pid, argv[0], &actions, &attributes, argv.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error{error, std::generic_category(), "starting the storage helper"};
  return pid;
}

}  // namespace

void run_storage_helper(const std::vector<std::string>& arguments) {
  try {
    serve_storage_worker(arguments);
  } catch (const std::exception& error) {
    write_all_bytes(STDERR_FILENO, fmt::format("{}\n", error.what()));
  }
  ::_exit(EXIT_FAILURE);
}

StorageHelper::StorageHelper(std::vector<JobDirectory> directories, std::uint64_t run_id, int rank, Seconds timeout)
    : directories_{std::move(directories)}, timeout_{timeout}, states_(directories_.size()) {
  constexpr Seconds max_visibility_timeout{5};
  HelperConfig config{run_id, rank, std::min(max_visibility_timeout, timeout / 2).count()};
  for (const JobDirectory& directory : directories_) config.accesses.push_back(directory.access);
  std::vector<std::string> arguments{get_executable_path(), std::string{storage_helper_flag}, to_json_text(config)};
  for (const JobDirectory& directory : directories_) arguments.push_back(directory.path);

  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0)
    throw std::system_error{errno, std::generic_category(), "opening a socket"};
  socket_ = FileDescriptor{sockets[0]};
  const FileDescriptor helper_socket{sockets[1]};
  begin_step("starting the storage helper", TimeoutClass::startup);
  pid_ = spawn_storage_helper(arguments, helper_socket.get());
}

StorageHelper::~StorageHelper() {
  // The helper removes its remaining test files when the socket closes, also from a slow directory that has timed out.
  if (std::ranges::count(states_, InspectionPhase::cleaned_up, &DirectoryState::phase) != std::ssize(states_)) return;
  ::kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
}

void StorageHelper::receive_states() {
  std::array<char, 16 * KiB> block;
  const ssize_t count = TEMP_FAILURE_RETRY(::read(socket_.get(), block.data(), block.size()));
  if (count <= 0) throw std::runtime_error{"the storage helper exited before it had tested every directory"};
  received_text_.append(block.data(), count);
  for (std::size_t end = 0; (end = received_text_.find('\n')) != std::string::npos; received_text_.erase(0, end + 1)) {
    const Json message = Json::parse(received_text_.substr(0, end));
    DirectoryState& state = states_.at(message.at(0).get<std::size_t>());
    if (!state.has_timed_out) state = message.at(1).get<DirectoryState>();
  }
}

const std::vector<DirectoryState>& StorageHelper::wait_for_phase(InspectionPhase phase) {
  const auto is_pending = [phase](const DirectoryState& state) { return state.phase < phase && !state.has_timed_out; };
  const auto poll_interval = std::chrono::ceil<std::chrono::milliseconds>(std::min(Seconds{0.25}, timeout_ / 4));
  // The wait is a sum of poll intervals, so that the time during which the job is suspended does not count.
  for (Seconds waited{}; waited < timeout_;) {
    const auto pending = std::ranges::find_if(states_, is_pending);
    if (pending == states_.end()) break;
    pollfd readable{.fd = socket_.get(), .events = POLLIN};
    const int ready_count = ::poll(&readable, 1, static_cast<int>(poll_interval.count()));
    if (ready_count > 0) receive_states();
    if (ready_count != 0) continue;
    waited += poll_interval;
    // Restarts the supervisor's timeout, which would otherwise kill this worker.
    begin_step("waiting for " + to_printable(directories_[pending - states_.begin()].path), TimeoutClass::steady_state);
  }
  for (DirectoryState& state : states_) state.has_timed_out |= is_pending(state);
  return states_;
}

const std::vector<DirectoryState>& StorageHelper::wait_for_inspection() {
  begin_step("testing the job's directories", TimeoutClass::steady_state);
  return wait_for_phase(InspectionPhase::inspected);
}

const std::vector<DirectoryState>& StorageHelper::find_test_files(const WriterRanks& writer_ranks) {
  begin_step("looking for other hosts' files in the output directories", TimeoutClass::steady_state);
  write_all_bytes(socket_.get(), to_json_text(writer_ranks) + "\n");
  return wait_for_phase(InspectionPhase::compared);
}

const std::vector<DirectoryState>& StorageHelper::remove_test_files() {
  begin_step("removing the test files", TimeoutClass::steady_state);
  ::shutdown(socket_.get(), SHUT_WR);
  return wait_for_phase(InspectionPhase::cleaned_up);
}

}  // namespace gpucheck
