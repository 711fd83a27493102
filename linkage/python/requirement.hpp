// Requirements and environment markers of Python packages, as PEP 508 defines them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "linkage/python/package_version.hpp"

namespace gpucheck {

struct Requirement {
  std::string name;  // Normalized, like `extras`.
  std::vector<std::string> extras;
  std::vector<VersionClause> clauses;
  std::string marker;  // Empty if the requirement is unconditional.

  [[nodiscard]] bool accepts(std::string_view version) const;
  /// Returns "name[extra]>=1,<2", without the marker.
  [[nodiscard]] std::string format() const;
};

/// Does not validate the marker. A URL is ignored, because any installed version satisfies it.
[[nodiscard]] std::optional<Requirement> parse_requirement(std::string_view text);

using MarkerVariables = std::map<std::string, std::string, std::less<>>;

/// Returns nullopt if `marker` is invalid, uses an undefined variable, or has more than 100 nested parentheses.
[[nodiscard]] std::optional<bool> evaluate_marker(std::string_view marker, const MarkerVariables& variables);

}  // namespace gpucheck
