// Decodes the JSON records in which Docker and log collectors store a container's output.
#pragma once

#include "diagnosis/log/text_window.hpp"

namespace gpucheck {

/// If the first 64 KiB of `source` contain a record such as {"log":"text\n","stream":"stderr"}, returns a source in
/// which each record is replaced by its text. All other lines, and all other logs, are unchanged.
[[nodiscard]] ByteSource decode_container_log(ByteSource source);

}  // namespace gpucheck
