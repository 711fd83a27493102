"""Finds the conditions and severities in the evaluators of a source file, and inserts a run-time switch at each."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

# Directories, and the files elsewhere that decide a verdict rather than render it. Each must yield a mutant.
MUTATED_PATHS = (
    "checks/",
    "cli/commands/",
    "linkage/",
    "diagnosis/finding.cpp",
    "launcher/stage_order.cpp",
    "report/bad_hosts.cpp",
    "report/metrics.cpp",
    "report/report.cpp",
    "report/waivers.cpp",
)
EVALUATOR_PREFIX = "evaluate_"
# An evaluator is a function that uses one of these types, or whose name or file name starts with EVALUATOR_PREFIX.
FINDING_USE = re.compile(r"\b(Findings?|Severity)\b|\.check =")
# So is a function that computes an evaluator's input: one that returns Xids or memory shares, or updates GpuSharing.
EVALUATOR_INPUT = re.compile(r"<Xid> \w+\(|(?<!const )\bGpuSharing&")
# A branch affects the verdict if it changes control flow or one of these members. Other branches only select text.
VERDICT_EFFECT = (
    r"\b(return|continue|throw)\b|\.(severity|cause|ranks|confirmed|is_shared)\b|\.check =|\.insert\(\w*rank"
    rf"|\b(add|add_findings?|report\w*|{EVALUATOR_PREFIX}\w+)\(|\(findings\)(;|$)"
)
MUTATED_SEVERITY = {"fail": "warn", "warn": "note", "note": "warn"}


@dataclass(frozen=True)
class Mutant:
    name: str  # Excludes the line number, so that it is stable under edits elsewhere in the file.
    path: str
    line_number: int

    @property
    def id(self) -> int:
        return zlib.crc32(self.name.encode())


@dataclass(frozen=True)
class Function:
    name: str
    signature: str
    body: str
    start: int  # The offsets of `body` in the file.
    end: int


def is_mutated_file(path: str) -> bool:
    return path.endswith(".cpp") and path.startswith(MUTATED_PATHS)


def mask_comments_and_literals(source: str) -> str:
    """Replaces comments and string and character literals with spaces, preserving offsets."""
    literal = r"""//.*|R"\((?s:.*?)\)"|"(?:\\.|[^"\\])*"|(?<!\w)'(?:\\.|[^'\\])'"""
    return re.sub(literal, lambda match: " " * len(match[0]), source)


def find_delimiter(code: str, start: int, delimiters: str) -> int:
    """Returns the offset of the first of `delimiters` from `start` that is outside nested brackets."""
    depth = 0
    for offset in range(start, len(code)):
        if depth == 0 and code[offset] in delimiters:
            return offset
        depth += (code[offset] in "([{") - (code[offset] in ")]}")
    raise ValueError(f"expected one of '{delimiters}' after: {code[start:start + 80]}")


def find_functions(code: str) -> Iterator[Function]:
    start = 0
    for delimiter in re.finditer(r"[;{}]", code):
        if delimiter.start() < start:
            continue
        signature, start = code[start : delimiter.start()], delimiter.end()
        name = re.search(r"(\w+)\(", re.sub(r"<.*?>", "", signature))
        if delimiter[0] == "{" and name:
            start = find_delimiter(code, start, "}") + 1
            yield Function(name[1], signature, code[delimiter.end() : start], delimiter.end(), start)


def find_evaluators(path: str, functions: list[Function]) -> list[Function]:
    """Returns the evaluators among `functions`, and the predicates among `functions` that they call."""
    evaluators = [
        function
        for function in functions
        if f"/{EVALUATOR_PREFIX}" in path
        or function.name.startswith(EVALUATOR_PREFIX)
        or EVALUATOR_INPUT.search(function.signature)
        or FINDING_USE.search(function.signature + function.body)
    ]
    predicates = [
        function for function in functions if re.search(rf"(bool|optional<.*>)\s{function.name}\(", function.signature)
    ]
    for evaluator in evaluators:  # Also visits the predicates that the loop appends.
        identifiers = set(re.findall(r"\w+", evaluator.body))
        evaluators += [callee for callee in predicates if callee.name in identifiers and callee not in evaluators]
    return sorted(evaluators, key=lambda evaluator: evaluator.start)


def compile_effect_pattern(code: str, functions: list[Function]) -> re.Pattern[str]:
    """Extends VERDICT_EFFECT with writes to the file's findings, and with calls of its functions that write them."""
    variables = {"findings?", *re.findall(r"\b(?:Findings?|Finding>|Severity|\w+Verdict>)&? (\w+)\b(?!\()", code)}
    pattern = rf"{VERDICT_EFFECT}|\b({'|'.join(variables)})( =|\.(push|emplace)_back)"
    write = re.compile(pattern.replace("return|continue|throw", "throw"))
    writers = {
        function.name
        for function in functions
        if re.search(rf"(?<!const )\bFindings?&|\bFindings?>? {function.name}\(", function.signature)
    }
    for match in re.finditer(r"\bauto (\w+) =\s+\[&[^{]*\{", code):  # Lambdas that capture by reference.
        if write.search(code, match.end(), find_delimiter(code, match.end(), "}")):
            writers.add(match[1])
    return re.compile("|".join([pattern, *(rf"\b{name}\(" for name in writers)]))


def find_conditions(code: str, evaluator: Function, effect_pattern: re.Pattern[str]) -> Iterator[tuple[int, int]]:
    """Yields the spans of `if` conditions, of `const bool` initializers, and of a predicate's return values."""
    for match in re.compile(r"\bif \(").finditer(code, evaluator.start, evaluator.end):
        end = find_delimiter(code, match.end(), ")")
        is_block = code[end + 1 :].lstrip().startswith("{")
        branch_end = find_delimiter(code, code.index("{", end) + 1 if is_block else end + 1, "}" if is_block else ";")
        if effect_pattern.search(code, end, branch_end):
            initializer_end = find_delimiter(code, match.end(), ";)")
            yield (initializer_end + 1 if initializer_end < end else match.end()), end
    is_predicate = re.search(r"\bbool \w+\(", evaluator.signature)
    indent = re.split(r"\S", evaluator.body)[0].split("\n")[-1]  # A more deeply indented return may be a lambda's.
    value_prefix = r"\bconst bool \w+ =" + (rf"|\n{indent}return (?!true;|false;)" if is_predicate else "")
    for match in re.compile(value_prefix).finditer(code, evaluator.start, evaluator.end):
        yield match.end(), find_delimiter(code, match.end(), ";")


def insert_mutants(path: str, source: str) -> tuple[str, list[Mutant]]:
    """Returns `source` with a switch for each mutant, and those mutants."""
    code = mask_comments_and_literals(source)
    functions = list(find_functions(code))
    effect_pattern = compile_effect_pattern(code, functions)
    mutants: list[Mutant] = []
    insertions: list[tuple[int, str]] = []
    name_counts: Counter[str] = Counter()

    def add_mutant(evaluator: Function, offset: int, description: str) -> str:
        """Returns the C++ expression that is true when the new mutant is enabled."""
        name = f"{path} {evaluator.name}: {' '.join(description.split())}"
        name_counts[name] += 1
        name += f" ({name_counts[name]})" if name_counts[name] > 1 else ""
        mutants.append(Mutant(name, path, source.count("\n", 0, offset) + 1))
        return f"is_mutant_enabled<{mutants[-1].id}>()"

    for evaluator in find_evaluators(path, functions):
        for start, end in find_conditions(code, evaluator, effect_pattern):
            never = add_mutant(evaluator, start, f"never {source[start:end]}")
            always = add_mutant(evaluator, start, f"always {source[start:end]}")
            if declaration := re.match(r"[\w\s:<>*&]+?(\w+) =\s", code[start:end]):
                insertions.append((end, f"; {declaration[1]} ? !{never} : {always}"))
            else:
                insertions += [(start, "(("), (end, f") ? !{never} : {always})")]
        scope = "(?:Severity::)?" if "using enum Severity" in evaluator.body else "Severity::"
        assigned_severity = re.compile(rf"(?<![=!<>]= )(?<![<>] )(?<![\w:]){scope}(fail|warn|note)\b(?!, &)")
        for match in assigned_severity.finditer(code, evaluator.start, evaluator.end):
            replacement = MUTATED_SEVERITY[match[1]]
            switch = add_mutant(evaluator, match.start(), f"{replacement} for {match[1]}")
            insertions += [(match.start(), f"({switch} ? Severity::{replacement} : "), (match.end(), ")")]
        # The default severity of a Finding is fail.
        for match in re.compile(r"\{\s*\.check =").finditer(code, evaluator.start, evaluator.end):
            end = find_delimiter(code, match.end(), ",}")
            if not re.match(r",\s*\.severity", code[end:]):
                switch = add_mutant(evaluator, match.end(), "warn for fail")
                insertions.append((end, f", .severity = {switch} ? Severity::warn : Severity::fail"))

    for offset, text in reversed(sorted(insertions, key=lambda insertion: insertion[0])):
        source = source[:offset] + text + source[offset:]
    return ('#include "scripts/mutation/mutant.hpp"\n#line 1\n' if mutants else "") + source, mutants
