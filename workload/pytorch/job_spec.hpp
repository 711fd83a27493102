// Describes a workload to the embedded Python modules.
#pragma once

#include "workload/batch_request.hpp"

namespace gpucheck {

/// Returns the keyword arguments of `JobSpec` in Python for `workload`, which has the model of `request`.
[[nodiscard]] ConfigJson make_job_spec(const BatchRequest& request, const Workload& workload);

}  // namespace gpucheck
