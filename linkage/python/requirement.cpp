#include "linkage/python/requirement.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "base/text.hpp"
#include "linkage/python/python_environment.hpp"

namespace gpucheck {
namespace {

/// Removes and returns the name at the start of `text`, and the whitespace around it.
std::string_view extract_name(std::string_view& text) {
  text = trim_whitespace(text);
  const auto end = std::ranges::find_if_not(text, [](unsigned char character) {
    return std::isalnum(character) != 0 || character == '.' || character == '_' || character == '-';
  });
  const std::string_view name{text.begin(), end};
  text = trim_whitespace(text.substr(name.size()));
  return name;
}

bool is_valid_name(std::string_view name) {
  return !name.empty() && std::isalnum(name.front()) != 0 && std::isalnum(name.back()) != 0;
}

/// A recursive descent parser that evaluates every operand, so that an error in any of them is detected.
class MarkerEvaluator {
 public:
  MarkerEvaluator(std::string_view marker, const MarkerVariables& variables) : text_{marker}, variables_{&variables} {}

  std::optional<bool> evaluate_all() {
    const bool result = evaluate_disjunction(0);
    return is_valid_ && trim_whitespace(text_).empty() ? std::optional{result} : std::nullopt;
  }

 private:
  struct Operand {
    std::string variable;  // Empty for a literal.
    std::string value;
  };

  bool skip_symbol(std::string_view symbol) {
    text_ = trim_whitespace(text_);
    if (!text_.starts_with(symbol)) return false;
    text_.remove_prefix(symbol.size());
    return true;
  }
  bool skip_keyword(std::string_view keyword) {
    std::string_view rest = text_;
    if (extract_name(rest) != keyword) return false;
    text_ = rest;
    return true;
  }

  bool evaluate_disjunction(int depth) {
    bool result = evaluate_conjunction(depth);
    while (is_valid_ && skip_keyword("or")) result |= evaluate_conjunction(depth);
    return result;
  }
  bool evaluate_conjunction(int depth) {
    bool result = evaluate_term(depth);
    while (is_valid_ && skip_keyword("and")) result &= evaluate_term(depth);
    return result;
  }
  bool evaluate_term(int depth) {
    constexpr int max_depth = 100;
    if (depth < max_depth && skip_symbol("(")) {
      const bool result = evaluate_disjunction(depth + 1);
      is_valid_ &= skip_symbol(")");
      return result;
    }
    const Operand left = read_operand();
    const std::string_view symbol = read_operator();
    const Operand right = read_operand();
    is_valid_ &= left.variable.empty() != right.variable.empty();
    return compare_values(left.variable + right.variable, left.value, symbol, right.value);
  }

  Operand read_operand() {
    for (const std::string_view quote : {"'", "\""}) {
      if (!skip_symbol(quote)) continue;
      const std::string_view literal = text_.substr(0, text_.find(quote));
      text_.remove_prefix(literal.size());
      is_valid_ &= skip_symbol(quote);
      return {.value = std::string{literal}};
    }
    // PEP 345 has the names "sys.platform" and "python_implementation".
    std::string name{extract_name(text_)};
    std::ranges::replace(name, '.', '_');
    if (name == "python_implementation") name = "platform_python_implementation";
    const auto found = variables_->find(name);
    is_valid_ &= found != variables_->end();
    return {name, is_valid_ ? found->second : ""};
  }
  std::string_view read_operator() {
    for (const std::string_view symbol : {"===", "==", "!=", "~=", "<=", ">=", "<", ">"}) {
      if (skip_symbol(symbol)) return symbol;
    }
    const bool is_negated = skip_keyword("not");
    is_valid_ &= skip_keyword("in");
    return is_negated ? "not in" : "in";
  }

  bool compare_values(const std::string& variable, std::string left, std::string_view symbol, std::string right) {
    if (variable == "extra") {
      left = normalize_distribution_name(left);
      right = normalize_distribution_name(right);
    }
    if (symbol.ends_with("in")) return contains(right, left) == (symbol == "in");
    if (matches_any_glob(variable, "python_version python_full_version implementation_version platform_release")) {
      if (const std::optional<VersionClause> clause = VersionClause::parse(std::string{symbol} + right))
        return clause->accepts(left);
    }
    // Other values have no order.
    is_valid_ &= symbol != "~=" && symbol != "===";
    return symbol == "!=" ? left != right : symbol.ends_with('=') && left == right;
  }

  std::string_view text_;
  const MarkerVariables* variables_;
  bool is_valid_ = true;
};

bool parse_extras(std::string_view text, Requirement& requirement) {
  for (std::string_view item : split_text(trim_whitespace(text), ",")) {
    const std::string_view extra = extract_name(item);
    if (!is_valid_name(extra) || !item.empty()) return false;
    requirement.extras.push_back(normalize_distribution_name(extra));
  }
  return true;
}

bool parse_specifier(std::string_view text, Requirement& requirement) {
  if (text.starts_with('(') && text.ends_with(')')) text = trim_whitespace(text.substr(1, text.size() - 2));
  if (text.size() > 1 && text.ends_with(',')) text.remove_suffix(1);
  for (const std::string_view item : split_text(text, ",")) {
    std::optional<VersionClause> clause = VersionClause::parse(item);
    if (!clause) return false;
    requirement.clauses.push_back(std::move(*clause));
  }
  return true;
}

}  // namespace

bool Requirement::accepts(std::string_view version) const {
  return std::ranges::all_of(clauses, [version](const VersionClause& clause) { return clause.accepts(version); });
}

std::string Requirement::format() const {
  std::string text = extras.empty() ? name : fmt::format("{}[{}]", name, fmt::join(extras, ","));
  for (const VersionClause& clause : clauses) text += (&clause == clauses.data() ? "" : ",") + clause.format();
  return text;
}

std::optional<Requirement> parse_requirement(std::string_view text) {
  const std::string_view name = extract_name(text);
  if (!is_valid_name(name)) return std::nullopt;
  Requirement requirement{.name = normalize_distribution_name(name)};
  if (text.starts_with('[')) {
    const std::size_t end = text.find(']');
    if (end == std::string_view::npos || !parse_extras(text.substr(1, end - 1), requirement)) return std::nullopt;
    text = trim_whitespace(text.substr(end + 1));
  }
  if (text.starts_with('@')) {
    // A URL may contain a semicolon, so whitespace ends it.
    text = trim_whitespace(text.substr(1));
    if (text.empty()) return std::nullopt;
    text.remove_prefix(std::min(text.find_first_of(" \t"), text.size()));
  }
  const std::size_t semicolon = text.find(';');
  if (!parse_specifier(trim_whitespace(text.substr(0, semicolon)), requirement)) return std::nullopt;
  if (semicolon == std::string_view::npos) return requirement;
  requirement.marker = trim_whitespace(text.substr(semicolon + 1));
  return requirement.marker.empty() ? std::nullopt : std::optional{std::move(requirement)};
}

std::optional<bool> evaluate_marker(std::string_view marker, const MarkerVariables& variables) {
  return MarkerEvaluator{marker, variables}.evaluate_all();
}

}  // namespace gpucheck
