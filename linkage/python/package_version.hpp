// Versions and version specifiers of Python packages, as PEP 440 defines them.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpucheck {

/// A non-negative integer of any size.
class VersionNumber {
 public:
  VersionNumber() = default;
  explicit VersionNumber(std::string_view digits);

  auto operator<=>(const VersionNumber&) const = default;  // NOLINT(modernize-use-nodiscard)

 private:
  std::size_t digit_count_ = 0;
  std::string digits_;  // Without leading zeros, so empty for 0.
};

struct PackageVersion {
  VersionNumber epoch;
  std::vector<VersionNumber> release;
  std::optional<std::pair<char, VersionNumber>> pre;  // The phase is 'a', 'b' or 'c'.
  std::optional<VersionNumber> post;
  std::optional<VersionNumber> dev;
  std::vector<std::pair<std::optional<VersionNumber>, std::string>> local;  // Each segment is a number or a word.

  [[nodiscard]] std::strong_ordering operator<=>(const PackageVersion& other) const;
  [[nodiscard]] bool operator==(const PackageVersion& other) const { return std::is_eq(*this <=> other); }
};

[[nodiscard]] std::optional<PackageVersion> parse_package_version(std::string_view text);

/// One clause of a specifier, such as ">=1.2" or "==1.*".
class VersionClause {
 public:
  [[nodiscard]] static std::optional<VersionClause> parse(std::string_view text);

  /// Accepts pre-releases, as installers do for an installed package.
  [[nodiscard]] bool accepts(std::string_view version) const;
  /// Returns whether `version` is below the lowest version that this clause accepts.
  [[nodiscard]] bool requires_newer_than(std::string_view version) const;
  [[nodiscard]] std::string format() const { return operator_ + operand_; }

 private:
  std::string operator_;
  std::string operand_;
  PackageVersion version_;  // `operand_` without a wildcard. Not set for "===".
};

}  // namespace gpucheck
