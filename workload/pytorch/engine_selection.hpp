// Decides whether the built-in graph or PyTorch provides the allocation trace of a model.
#pragma once

#include "workload/pytorch/pytorch_pass_source.hpp"

namespace gpucheck {

/// Applies the options of the adapter that `request` may name, resolves `request.engine`, and sets `pass_source` unless
/// it is for the reference model. `request.config` must have been read. Never runs Python. Throws UsageError if the
/// config is malformed, or if the requested engine cannot apply.
void select_engine(BatchRequest& request, const TracerSettings& tracer_settings);

}  // namespace gpucheck
