// The faults that can be injected into a large job. A single faulty GPU is rank 1234, and a single faulty host is its
// host, node0154.
#include <csignal>

#include "tests/scale/cluster.hpp"

namespace gpucheck::scale {
namespace {

constexpr int faulty_rank = 1234;
constexpr int faulty_host = faulty_rank / ranks_per_host;

/// Returns a hash from 0 to 99, so that the selected ranks do not form ranges.
int get_hash_bucket(int number) {
  return static_cast<int>((static_cast<std::uint32_t>(number) * 2654435761U >> 8) % 100);
}

bool is_collective_test(const ProbeRequest& request) { return request.probe == "collectives.test"; }

bool includes_faulty_host(const RankSet& ranks) {
  const auto found = ranks.lower_bound(faulty_host * ranks_per_host);
  return found != ranks.end() && get_host_index(*found) == faulty_host;
}

void set_failure(ProbeResponse& response, ProbeStatus status, std::string step, std::string error_message,
                 int signal_number = 0) {
  response = {.rank = response.rank,
              .status = status,
              .step_description = std::move(step),
              .error_message = std::move(error_message),
              .failure = {.signal = signal_number}};
}

void inject_hang(ProbeResponse& response) {
  set_failure(response, ProbeStatus::timed_out, "running an all-reduce", "made no progress for 15 s");
}
void inject_corruption(ProbeResponse& response) { response.data.at("measurement").at("mismatch_count") = 1; }
void scale_number(Json& number, double factor) { number = number.get<double>() * factor; }

void inject_slow_adapter(const ProbeRequest& request, ProbeResponse& response) {
  if (!is_collective_test(request) || !request.spans_hosts() || !request.group.ranks.contains(faulty_rank)) return;
  for (Json& seconds : response.data.at("measurement").at("iteration_seconds")) scale_number(seconds, 2.5);
}

void inject_unreachable_host(const ProbeRequest& request, ProbeResponse& response) {
  if (request.probe != "collectives.connect") return;
  for (std::size_t attempt_index = 0; attempt_index < response.data.size(); ++attempt_index) {
    if (get_host_index(request.rank) == faulty_host ||
        request.group.arguments[attempt_index].at("address") == format_host_address(faulty_host))
      response.data[attempt_index] = "No route to host";
  }
}

void inject_hung_mount(const ProbeRequest& request, ProbeResponse& response) {
  if (request.probe == "storage.remove-files" && get_host_index(request.rank) == faulty_host)
    response.data.at(0).at("has_timed_out") = true;
}

void inject_distinct_errors(const ProbeRequest& request, ProbeResponse& response) {
  if (request.probe != "devices.open") return;
  set_failure(response, ProbeStatus::error, "creating a CUDA context",
              fmt::format("/scratch/{}/job.{}/libhook.so: file too short",
                          format_host_name(get_host_index(request.rank)), 30000 + request.rank));
}

void inject_mixed_faults(const ProbeRequest& request, ProbeResponse& response) {
  const int bucket = get_hash_bucket(request.rank);
  Json& data = response.data;
  if (request.probe == "devices.health") {
    if (bucket == 0) data.at("errors").at("uncorrected_ecc") = request.rank;
    if (bucket == 1) data.at("errors").at("remap_failed") = true;
    if (bucket == 2) data.at("errors").at("repair_pending") = true;
    if (bucket == 3) data.at("errors").at("wants_recovery") = true;
    if (bucket == 4) data.at("errors").at("lacks_fabric") = true;
    if (bucket == 5) data.at("errors").at("active_nvlinks") = 12;
    if (bucket == 6) data.at("errors").at("xids") = Json::array({request.rank % 2 == 0 ? 79 : 48});
    if (bucket == 7) data.at("identity").at("power_limit_watts") = 200 + request.rank % 300;
    if (bucket == 8) data.at("identity").at("vbios") = fmt::format("96.00.{}", request.rank);
    if (bucket == 9) data.at("sharing").at("is_shared") = true;
    if (get_hash_bucket(get_host_index(request.rank)) < 10)
      data.at("identity").at("driver") = fmt::format("575.{}", bucket % 9);
  } else if (request.probe == "devices.load-telemetry") {
    if (bucket == 10) data.at("brakes_for_heat") = true;
    if (bucket == 11) data.at("brakes_for_power") = true;
    if (bucket == 12) data.at("pcie_lanes") = 4;
    if (bucket == 13) data.at("pcie_generation") = 1;
  } else if (request.probe == "devices.open") {
    if (bucket == 14)
      set_failure(response, ProbeStatus::crashed, "creating a CUDA context", "was killed by signal 11", SIGSEGV);
    if (bucket == 15)
      set_failure(response, ProbeStatus::timed_out, "creating a CUDA context", "made no progress for 120 s");
  }
}

const std::map<std::string, FaultInjector> faults_by_name{
    {"none", [](const ProbeRequest&, ProbeResponse&) {}},
    {"slow-gpu",
     [](const ProbeRequest& request, ProbeResponse& response) {
       if (request.probe == "compute.speed" && request.rank == faulty_rank)
         scale_number(response.data.at("gemm_tflops"), 0.7);
     }},
    {"wrong-sums",
     [](const ProbeRequest& request, ProbeResponse& response) {
       if (is_collective_test(request) && request.group.ranks.contains(faulty_rank)) inject_corruption(response);
     }},
    {"wrong-sums-in-large-groups",
     [](const ProbeRequest& request, ProbeResponse& response) {
       if (is_collective_test(request) && request.group.ranks.size() >= 64 && request.group.ranks.contains(faulty_rank))
         inject_corruption(response);
     }},
    {"hanging-host",
     [](const ProbeRequest& request, ProbeResponse& response) {
       if (is_collective_test(request) && request.spans_hosts() && includes_faulty_host(request.group.ranks))
         inject_hang(response);
     }},
    {"scattered-hosts",
     [](const ProbeRequest& request, ProbeResponse& response) {
       const RankSet& ranks = request.group.ranks;
       const bool is_within_faulty_host = !request.spans_hosts() && get_hash_bucket(get_host_index(request.rank)) < 30;
       if (is_collective_test(request) && (ranks.size() > 2 || is_within_faulty_host)) inject_corruption(response);
     }},
    {"scattered-gpus",
     [](const ProbeRequest& request, ProbeResponse& response) {
       const auto is_faulty = [](int rank) { return get_hash_bucket(rank) < 8; };
       if (is_collective_test(request) && std::ranges::any_of(request.group.ranks, is_faulty))
         inject_corruption(response);
     }},
    {"other-driver",
     [](const ProbeRequest& request, ProbeResponse& response) {
       if (request.probe == "devices.health" && get_hash_bucket(get_host_index(request.rank)) < 50)
         response.data.at("identity").at("driver") = "580.82.07";
     }},
    {"lost-rank",
     [](const ProbeRequest& request, ProbeResponse& response) {
       if (request.probe == "devices.load-telemetry" && request.rank == faulty_rank)
         set_failure(response, ProbeStatus::crashed, "copying from the host", "was killed by signal 9 (Killed)",
                     SIGKILL);
     }},
    {"lost-host",
     [](const ProbeRequest& request, ProbeResponse&) {
       if (request.probe == "devices.health" && get_host_index(request.rank) == faulty_host) throw HostLost{};
     }},
    {"slow-nvlink",
     [](const ProbeRequest& request, ProbeResponse& response) {
       if (request.probe == "compute.peer-read" && request.rank == faulty_rank &&
           response.data.at("source") == faulty_rank + 1)
         scale_number(response.data.at("gb_per_s"), 0.5);
     }},
    {"hung-mount", inject_hung_mount},
    {"slow-adapter", inject_slow_adapter},
    {"cut-off-host", inject_unreachable_host},
    {"every-rank", inject_distinct_errors},
    {"many", inject_mixed_faults},
};

}  // namespace

FaultInjector find_fault_injector(const std::string& name) { return faults_by_name.at(name); }

}  // namespace gpucheck::scale
