"""The model and the training options that gpucheck requests, and the typed error. Does not import PyTorch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

NON_FINITE_NUMBERS = ("NaN", "Infinity", "-Infinity")


class ModelError(Exception):
    """A failure whose `kind` gpucheck acts on. `package` names the distribution for the kind `missing_package`."""

    def __init__(self, kind: str, message: str, package: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.package = package


def describe_exception(error: BaseException) -> str:
    """Returns the type and the message of `error` on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


@dataclass(frozen=True)
class JobSpec:
    config: dict[str, Any]
    model_directory: str | None = None
    trust_remote_code: bool = False
    seq_len: int | None = None
    image_size: int | None = None
    precision: str = "fp32"
    attention: str = "sdpa"
    checkpointing: bool = False
    packed: bool = False
    disables_kv_cache: bool = False
    fused_loss: bool = False
    quantize: str | None = None
    lora_rank: int = 0
    lora_targets: list[str] = field(default_factory=list)
    lora_dropout: float = 0.0
    adapter_config: dict[str, Any] | None = None

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank > 0 or self.adapter_config is not None


def restore_numbers(value: Any) -> Any:
    """Converts the strings, and transformers' objects, that represent non-finite numbers in JSON."""
    if isinstance(value, dict):
        members = {key: restore_numbers(member) for key, member in value.items()}
        return members["__float__"] if list(members) == ["__float__"] else members
    if isinstance(value, list):
        return [restore_numbers(member) for member in value]
    return float(value) if value in NON_FINITE_NUMBERS else value


def parse_job_spec(values: dict[str, Any]) -> JobSpec:
    return JobSpec(**{**values, "config": restore_numbers(values["config"])})
