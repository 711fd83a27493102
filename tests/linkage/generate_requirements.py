"""Prints seeded random requirements and markers as JSON, each with the result of `packaging`: null if it is invalid."""

import json
import random
import sys

from packaging.markers import Marker
from packaging.requirements import Requirement

CASE_COUNT = 5_000  # Of specifiers, and of markers.
OPERATORS = ["==", "!=", "<", "<=", ">", ">=", "~=", "==="]
VARIABLES = {
    "python_version": "3.11",
    "python_full_version": "3.11.2",
    "implementation_version": "3.11.2",
    "implementation_name": "cpython",
    "platform_python_implementation": "CPython",
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
    "platform_release": "6.1.0-18-amd64",
    "extra": "and-cuda",
}
generator = random.Random(440)
choose = generator.choice


def choose_optional(probability, *choices):
    return choose(choices) if generator.random() < probability else ""


def generate_suffix(probability, *labels):
    label = choose_optional(probability, *labels)
    return label and choose(["", ".", "-", "_"]) + label + choose(["", "0", "1", "2", ".1", "-02"])


def generate_version(release):
    return "".join([
        choose_optional(0.03, "v"),
        choose_optional(0.03, "0!", "1!"),
        release + choose_optional(0.3, ".0", ".1", ".0.0", ".10", ".99999999999999999999"),
        generate_suffix(0.25, "a", "b", "rc", "c", "alpha", "Beta", "pre", "preview", "RC"),
        generate_suffix(0.2, "post", "rev", "r") or choose_optional(0.03, "-1"),
        generate_suffix(0.2, "dev"),
        choose_optional(0.1, "+cu128", "+CU128", "+1", "+01", "+a.1", "+a-1", "+1.a"),
    ])


def generate_specifier_case():
    releases = generator.sample(["0", "1", "1.0", "1.1", "01.1", "1.9", "1.10", "2", "2.0.0"], 2)
    clauses = [
        choose(OPERATORS) + choose(["", " "])
        + (choose(releases) + ".*" if generator.random() < 0.1 else generate_version(choose(releases)))
        for _ in range(choose([1, 1, 1, 2]))
    ]
    # `packaging` reads a comma that directly follows the operand of "===" as part of it.
    specifier = choose([" ,", " , "] if clauses[0].startswith("===") else [",", ", ", " ,"]).join(clauses)
    text = choose(["name", "Some_Name.x ", "name[a]", "name [a, B_c] "])
    text += choose(["{}", "{}", "({})"]).format(specifier)
    text += choose_optional(0.1, " ; os_name == 'posix'") or choose_optional(0.01, " x", ";", ")")
    version = generate_version(releases[0])
    try:
        return text, version, Requirement(text).specifier.contains(version, prereleases=True)
    except ValueError:
        return text, version, None


def generate_marker(depth=0):
    if depth < 3 and generator.random() < 0.4:
        marker = generate_marker(depth + 1) + choose([" and ", " or "]) + generate_marker(depth + 1)
        return choose(["{}", "({})", "( {} )"]).format(marker)
    name = choose([*VARIABLES, "python_version", "python_full_version", "sys.platform", "python_implementation"])
    values = [VARIABLES.get(name, "linux"), "win32", "And_Cuda", "linux darwin", "", "3.11.*", "3.9", "3"]
    value = generate_version(choose(["3.11", "3.11.2", "3.8"])) if generator.random() < 0.3 else choose(values)
    operands = [name + choose_optional(0.005, "_x"), choose(["'{}'", '"{}"']).format(value)]
    if generator.random() < 0.15:
        operands.reverse()
    operator = choose([*OPERATORS[:6] * 4, *OPERATORS[6:], " in ", " in ", " not in ", " not  in "])
    return choose(["", " "]).join([operands[0], operator, operands[1]]) + choose_optional(0.005, ")", " or", "'")


def generate_marker_case():
    marker = generate_marker()
    try:
        return marker, Marker(marker).evaluate(VARIABLES)
    except ValueError:
        return marker, None


json.dump(
    {
        "variables": VARIABLES,
        "specifiers": [generate_specifier_case() for _ in range(CASE_COUNT)],
        "markers": [generate_marker_case() for _ in range(CASE_COUNT)],
    },
    sys.stdout,
)
