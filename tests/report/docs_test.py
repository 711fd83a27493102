"""Runs each gpucheck command that the README, the docs, the examples and --help show."""

import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import ENVIRONMENT, SOURCE, CommandTest, make_report

sys.path.append(str(SOURCE / "tests/pytorch"))
from snapshot_test import Job, record_snapshot  # noqa: E402

PAGES = [*SOURCE.glob("*.md"), *SOURCE.glob("docs/*.md")]
LAUNCHERS = {"mpirun", "mpiexec", "srun", "torchrun", "gpusim", "RUN"}
OUTPUTS = {"--json", "--junit", "--prometheus", "--html", "--bad-hosts"}
TINY_MODEL = {"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": 64, "n_positions": 8192}


def extract_shell_lines(page):
    for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL):
        lines = block.replace("\\\n", " ").splitlines()
        is_shell_block = language in ("sh", "bash", "dockerfile")
        yield from (line.removeprefix("$ ") for line in lines if is_shell_block or line.startswith("$ "))


def extract_gpucheck_arguments(line):
    """Yields the arguments of each gpucheck command in the shell line `line`."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for argument in lexer if "gpucheck" in line else []:
        if re.fullmatch(r"[|&;()<>]+", argument):
            if ">" in argument and commands[-1][-1:] == ["2"]:
                commands[-1].pop()
            commands.append([])
        elif commands[-1] or not re.fullmatch(r"if|!|\w+=.*", argument):
            commands[-1].append(argument)
    for arguments in commands:
        programs = [Path(argument).name for argument in arguments]
        if "gpucheck" in programs and (programs[0] == "gpucheck" or programs[0] in LAUNCHERS):
            yield arguments[programs.index("gpucheck") + 1 :]


def make_memory_snapshot(batch):
    """Returns a pickled PyTorch memory snapshot of three training steps on the fake allocator."""
    return pickle.dumps(record_snapshot(batch, Job()))


class DocsTest(CommandTest):
    def substitute_fixtures(self, arguments):
        """Replaces each file name in `arguments` with a small fixture, and adds a time limit to a long run."""
        command = arguments[0] if arguments and not arguments[0].startswith("-") else ""
        usage = self.run_gpucheck(*filter(None, [command]), "--help").stdout
        options = re.findall(r"^  (?:(-\w), )?(--[\w-]+) [^ \n]", usage, re.MULTILINE)
        options_with_values = {name for names in options for name in names if name}
        fixtures = {"--baseline": "saved.json", "--config": str(SOURCE / "examples/site.ini"), "--root": "/"}
        fixtures |= {"--program": "/usr/bin/python3", "--import": "json", "--data-dir": str(SOURCE / "docs")}
        fixtures |= {"--output-dir": "."} | {name: f"out{name}" for name in OUTPUTS}
        operand = {"report": "saved.json", "explain": "job.log", "libs": "/usr/bin/python3"}.get(command)
        gpucheck_arguments, trial = (
            (arguments[: arguments.index("--")], ["--", "false", "{batch}"]) if "--" in arguments else (arguments, [])
        )
        result = gpucheck_arguments[: bool(command)]
        for previous, argument in list(zip(["", *gpucheck_arguments], gpucheck_arguments, strict=False))[
            bool(command) :
        ]:
            if previous == "--model" and ("/" in argument or argument.endswith(".json")):
                result.append("config.json")
            elif previous == "--snapshot":
                batch = int(argument.split("=")[0])
                result.append(f"{batch}={self.write_file(f'{batch}.pickle', make_memory_snapshot(batch))}")
            elif previous in options_with_values:
                result.append(fixtures.get(previous, argument))
            else:
                result.append(argument if argument.startswith("-") or not operand else operand)
        if command == "libs":
            result.append(operand)
        if "--time-limit" in options_with_values and "cpu" not in result:
            result += ["--time-limit", "50ms"]
        return result + trial

    def test_every_documented_command_is_accepted_and_writes_a_report(self):
        self.write_file("saved.json", json.dumps(make_report()))
        self.write_file("config.json", json.dumps(TINY_MODEL))
        self.write_file("job.log", "torch.OutOfMemoryError: CUDA out of memory.\n")
        self.write_file("scenario.json", '{"gpus": 2}')
        lines = [line for page in PAGES for line in extract_shell_lines(page)]
        general_help = self.run_gpucheck("--help").stdout
        for command in [[], *([name] for name in re.findall(r"^  ([a-z]+) ", general_help.split("Options")[0], re.M))]:
            examples = self.run_gpucheck(*command, "--help").stdout.split("Examples:\n")[1].split("\n\n")[0]
            lines += [re.split(r"\s{2,}", line.strip())[0] for line in examples.splitlines()]
        for example in SOURCE.glob("examples/kubernetes/*"):
            for call in re.findall(r"/bin/(gpucheck,? --[^\]\n]*)", example.read_text()):
                lines.append(call.replace(",", ""))
        calls = {
            tuple(self.substitute_fixtures(arguments)): line
            for line in lines
            for arguments in extract_gpucheck_arguments(line)
        }
        self.assertGreater(len(calls), 25)

        def run_documented_command(index, arguments):
            environment = ENVIRONMENT | {"GPUCHECK_JSON": f"{index}.json"}
            command = ["gpusim", "scenario.json", "--", "gpucheck", *arguments]
            log = "step 1\n"
            return subprocess.run(
                command, cwd=self.directory, env=environment, input=log, capture_output=True, text=True
            )

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(run_documented_command, range(len(calls)), calls))
        for index, ((arguments, line), result) in enumerate(zip(calls.items(), results, strict=True)):
            with self.subTest(line):
                self.assertIn(
                    result.returncode, (0,) if "cpu" in arguments and "--" not in arguments else (0, 1), result.stderr
                )
                if not {"--json", "--help", "--version"} & set(arguments):
                    self.read_report(f"{index}.json")

    def test_every_referenced_link_and_script_exists(self):
        for page in PAGES:
            text = page.read_text()
            prose = re.sub(r"(?s)```.*?```", "", text)
            links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose)]
            scripts = [SOURCE / path for path in re.findall(r"(?<![\w/])(?:scripts|docker|bench)/[\w./-]*\w", text)]
            self.assertEqual([path for path in links + scripts if not path.exists()], [], page)


if __name__ == "__main__":
    unittest.main()
