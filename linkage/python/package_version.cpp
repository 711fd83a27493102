#include "linkage/python/package_version.hpp"

#include <algorithm>
#include <tuple>

#include "base/text.hpp"

namespace gpucheck {
namespace {

constexpr std::string_view decimal_digits = "0123456789";
constexpr std::string_view version_separators = ".-_";

/// Each function removes what it matches from the start of `text`, and otherwise leaves `text` unchanged.
struct VersionScanner {
  std::string_view text;

  bool skip_prefix(std::string_view prefix) {
    if (!text.starts_with(prefix)) return false;
    text.remove_prefix(prefix.size());
    return true;
  }
  void skip_separator() {
    if (text.find_first_of(version_separators) == 0) text.remove_prefix(1);
  }
  std::optional<VersionNumber> read_number(std::string_view prefix = {}) {
    const std::size_t end = std::min(text.find_first_not_of(decimal_digits, prefix.size()), text.size());
    if (!text.starts_with(prefix) || end == prefix.size()) return std::nullopt;
    VersionNumber number{text.substr(prefix.size(), end - prefix.size())};
    text.remove_prefix(end);
    return number;
  }
  /// Reads one of `labels` and its number, such as ".post1". The separators and the number are optional.
  std::optional<VersionNumber> read_labeled_number(std::initializer_list<std::string_view> labels) {
    VersionScanner rest = *this;
    rest.skip_separator();
    if (std::ranges::none_of(labels, [&rest](std::string_view label) { return rest.skip_prefix(label); }))
      return std::nullopt;
    rest.skip_separator();
    *this = rest;
    return read_number().value_or(VersionNumber{});
  }
};

/// Returns the first `count` release numbers, padded with zeros.
std::vector<VersionNumber> resize_release(const PackageVersion& version, std::size_t count) {
  std::vector<VersionNumber> release = version.release;
  release.resize(count);
  return release;
}

bool has_release_prefix(const PackageVersion& version, const PackageVersion& prefix, std::size_t count) {
  return version.epoch == prefix.epoch && resize_release(version, count) == resize_release(prefix, count);
}

}  // namespace

VersionNumber::VersionNumber(std::string_view digits)
    : digits_{digits.substr(std::min(digits.find_first_not_of('0'), digits.size()))} {
  digit_count_ = digits_.size();
}

std::strong_ordering PackageVersion::operator<=>(const PackageVersion& other) const {
  const auto get_sort_key = [count = std::max(release.size(), other.release.size())](const PackageVersion& version) {
    // 1.0.dev1 < 1.0a1.dev1 < 1.0a1 < 1.0 < 1.0+local < 1.0.post1.dev1 < 1.0.post1
    const int phase = version.pre ? 1 : version.dev && !version.post ? 0 : 2;
    return std::tuple{version.epoch, resize_release(version, count), phase,       version.pre,
                      version.post,  !version.dev.has_value(),       version.dev, version.local};
  };
  return get_sort_key(*this) <=> get_sort_key(other);
}

std::optional<PackageVersion> parse_package_version(std::string_view text) {
  const std::string lower_case = to_lower_case(trim_whitespace(text));
  VersionScanner scanner{lower_case};
  PackageVersion version;
  scanner.skip_prefix("v");
  std::optional<VersionNumber> number = scanner.read_number();
  if (number && scanner.skip_prefix("!")) version.epoch = *std::exchange(number, scanner.read_number());
  for (; number; number = scanner.read_number(".")) version.release.push_back(*number);
  if (version.release.empty()) return std::nullopt;

  if (const auto alpha = scanner.read_labeled_number({"alpha", "a"})) {
    version.pre = {'a', *alpha};
  } else if (const auto beta = scanner.read_labeled_number({"beta", "b"})) {
    version.pre = {'b', *beta};
  } else if (const auto candidate = scanner.read_labeled_number({"preview", "pre", "rc", "c"})) {
    version.pre = {'c', *candidate};
  }
  version.post = scanner.read_number("-");
  if (!version.post) version.post = scanner.read_labeled_number({"post", "rev", "r"});
  version.dev = scanner.read_labeled_number({"dev"});
  if (scanner.text.empty()) return version;

  if (!scanner.skip_prefix("+") || scanner.text.empty()) return std::nullopt;
  for (const std::string_view segment : split_text(scanner.text, version_separators)) {
    if (segment.empty() || segment.find_first_not_of("0123456789abcdefghijklmnopqrstuvwxyz") != std::string_view::npos)
      return std::nullopt;
    const bool is_number = segment.find_first_not_of(decimal_digits) == std::string_view::npos;
    version.local.emplace_back(is_number ? std::optional{VersionNumber{segment}} : std::nullopt,
                               is_number ? "" : segment);
  }
  return version;
}

std::optional<VersionClause> VersionClause::parse(std::string_view text) {
  text = trim_whitespace(text);
  VersionClause clause;
  for (const std::string_view symbol : {"===", "==", "!=", "~=", "<=", ">=", "<", ">"}) {
    if (clause.operator_.empty() && text.starts_with(symbol)) clause.operator_ = symbol;
  }
  clause.operand_ = trim_whitespace(text.substr(clause.operator_.size()));
  if (clause.operator_.empty() || clause.operand_.find_first_of(" \t;)") != std::string::npos) return std::nullopt;
  if (clause.operator_ == "===") return clause;

  const bool has_wildcard = clause.operand_.ends_with(".*");
  const std::optional<PackageVersion> version =
      parse_package_version(clause.operand_.substr(0, clause.operand_.size() - (has_wildcard ? 2 : 0)));
  if (!version) return std::nullopt;
  const bool is_equality = clause.operator_ == "==" || clause.operator_ == "!=";
  const bool has_suffix = version->pre || version->post || version->dev || !version->local.empty();
  if ((has_wildcard && (!is_equality || has_suffix)) || (!version->local.empty() && !is_equality) ||
      (clause.operator_ == "~=" && version->release.size() < 2)) {
    return std::nullopt;
  }
  clause.version_ = *version;
  return clause;
}

bool VersionClause::accepts(std::string_view version) const {
  if (operator_ == "===") return to_lower_case(version) == to_lower_case(operand_);
  std::optional<PackageVersion> candidate = parse_package_version(version);
  if (!candidate) return false;
  if (version_.local.empty()) candidate->local.clear();

  if (operator_ == "==" || operator_ == "!=") {
    const bool is_equal = operand_.ends_with(".*") ? has_release_prefix(*candidate, version_, version_.release.size())
                                                   : *candidate == version_;
    return is_equal == (operator_ == "==");
  }
  if (operator_ == "~=")
    return *candidate >= version_ && has_release_prefix(*candidate, version_, version_.release.size() - 1);
  if (operator_ == "<=") return *candidate <= version_;
  if (operator_ == ">=") return *candidate >= version_;
  if (operator_ == "<") {
    // "<2.0" excludes the pre-releases of 2.0.
    PackageVersion bound = version_;
    if (!bound.pre && !bound.dev) bound.dev.emplace();
    return *candidate < bound;
  }
  // ">2.0" excludes the post-releases of 2.0.
  if (candidate->post && !version_.post && !version_.dev) {
    candidate->post.reset();
    candidate->dev.reset();
  }
  return *candidate > version_;
}

bool VersionClause::requires_newer_than(std::string_view version) const {
  const std::optional<PackageVersion> candidate = parse_package_version(version);
  const bool has_lower_bound = operator_.starts_with('>') || operator_ == "==" || operator_ == "~=";
  return has_lower_bound && candidate && *candidate <= version_ && !accepts(version);
}

}  // namespace gpucheck
