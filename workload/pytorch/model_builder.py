"""Builds the model that a config describes, with random weights, on the current default device."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from job_spec import JobSpec, ModelError, describe_exception
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

MAX_LAYER_COUNT = 1024
MAX_EXPERT_COUNT = 16384
FLASH_ATTENTION = "flash_attention_2"
# The tasks that are assumed, in this order, for a config whose class has no loss.
DEFAULT_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "CTC",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
)
REMOTE_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")


def list_forward_parameters(model: Any) -> set[str]:
    """Returns the parameter names of the `forward` method of a model or a model class."""
    return set(inspect.signature(model.forward).parameters)


def iterate_configs(config: Any) -> Iterator[Any]:
    """Yields `config` and the configs nested in it."""
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, transformers.PretrainedConfig):
            yield from iterate_configs(value)


def validate_sizes(values: dict[str, Any]) -> None:
    """Rejects counts for which only building the modules would take minutes."""
    for key, value in values.items():
        if isinstance(value, dict):
            validate_sizes(value)
        elif isinstance(value, int) and key.endswith(("layers", "n_layer", "depth", "experts")):
            limit = MAX_EXPERT_COUNT if key.endswith("experts") else MAX_LAYER_COUNT
            if value > limit:
                raise ModelError("too_large", f'"{key}" is {value}, but the limit is {limit}')


def get_class_name(values: dict[str, Any]) -> str | None:
    names = values.get("architectures") or [None]
    if not isinstance(names, list) or not isinstance(names[0], (str, type(None))):
        raise ModelError("invalid_config", '"architectures" must be a list of class names')
    return names[0]


def find_model_class(name: str) -> Any:
    """Returns the model class `name` of transformers, or None. Early configs spell LlamaForCausalLM as LLaMA."""
    if not hasattr(transformers, name):
        name = next((known for known in dir(transformers) if known.lower() == name.lower()), name)
    found: Any = getattr(transformers, name, None)
    if getattr(found, "is_dummy", False):
        found()  # Raises an ImportError that names the package which the class requires.
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def find_default_class(model_type: str) -> Any:
    for task in DEFAULT_TASKS:
        if name := getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).get(model_type):
            return find_model_class(name if isinstance(name, str) else name[0])
    return None


def load_remote_classes(spec: JobSpec, name: str | None) -> tuple[Any, Any]:
    """Imports the config class and the model class from the files in `spec.model_directory`."""
    auto_map = spec.config["auto_map"]
    references = [value for key, value in auto_map.items() if key.startswith("AutoModel") and isinstance(value, str)]
    candidates = [value for value in references if value.endswith(f".{name}")]
    candidates += [auto_map[key] for key in REMOTE_AUTO_CLASSES if key in auto_map] + references
    if spec.model_directory is None:
        raise ModelError("remote_code", "the model's code requires its directory; pass the directory as --model")

    def load_class(reference: str) -> Any:
        return get_class_from_dynamic_module(reference, spec.model_directory or "", local_files_only=True)

    try:
        model_class = load_class(candidates[0])
        return load_class(auto_map["AutoConfig"]) if "AutoConfig" in auto_map else model_class.config_class, model_class
    except OSError as error:
        message = f"{candidates[0]} is not in {spec.model_directory}, and nothing is downloaded"
        raise ModelError("remote_code", f"{message} ({describe_exception(error)})") from error


def resolve_classes(spec: JobSpec, assumptions: dict[str, str]) -> tuple[Any, Any, bool]:
    """Returns the config class, the model class, and whether the model's head is assumed."""
    name, model_type = get_class_name(spec.config), spec.config.get("model_type")
    if not isinstance(model_type, (str, type(None))):
        raise ModelError("invalid_config", '"model_type" must be a string')
    if not name and not model_type:
        raise ModelError("unsupported_model", 'the config has neither "architectures" nor "model_type"')
    auto_map = spec.config.get("auto_map")
    has_remote_code = isinstance(auto_map, dict) and any(key.startswith("AutoModel") for key in auto_map)
    if has_remote_code and spec.trust_remote_code:
        return (*load_remote_classes(spec, name), False)

    is_known_type = model_type in transformers.CONFIG_MAPPING
    model_class = find_model_class(name) if name else None
    if not name and is_known_type and (base_name := modeling_auto.MODEL_MAPPING_NAMES.get(model_type or "")):
        model_class = find_model_class(base_name if isinstance(base_name, str) else base_name[0])
    if not name and model_class is None:
        model_class = find_default_class(model_type or "")
    if model_class is None or (has_remote_code and model_type and not is_known_type):
        subject = f"{name or model_type} is not in transformers {transformers.__version__}"
        if has_remote_code:
            message = f"{subject}: it is remote code, which runs only with --trust-remote-code"
            raise ModelError("remote_code", message)
        raise ModelError("unsupported_model", f"{subject}; a newer version may have it")
    if has_remote_code:
        assumptions["native_code"] = "the model's class in transformers (otherwise: --trust-remote-code)"

    config_class = transformers.CONFIG_MAPPING[model_type] if is_known_type else model_class.config_class
    has_loss = list_forward_parameters(model_class) & {"labels", "start_positions", "return_loss"}
    default_class = None if has_loss else find_default_class(config_class.model_type)
    is_assumed = default_class is not None and model_class.__name__.endswith("Model") and "For" not in (name or "")
    return config_class, default_class if is_assumed else model_class, is_assumed or not name


def load_config(config_class: Any, spec: JobSpec, assumptions: dict[str, str]) -> Any:
    values = copy.deepcopy(spec.config)
    for section in (values, values.get("text_config")):
        quantization = section.pop("quantization_config", None) if isinstance(section, dict) else None
        if isinstance(quantization, dict):
            method = quantization.get("quant_method", "quantized")
            assumptions["dequantized"] = f"the checkpoint's {method} weights are dequantized, except under --quantize"
    try:
        config = config_class.from_dict(values)
    except ImportError:
        raise
    except Exception as error:
        raise ModelError("invalid_config", f"transformers rejects the config: {describe_exception(error)}") from error
    for section in iterate_configs(config):
        if spec.disables_kv_cache and hasattr(section, "use_cache"):
            section.use_cache = False
        # A step in which LayerDrop skips no layer needs the most memory.
        for key in [key for key, value in vars(section).items() if key.endswith("layerdrop") and value]:
            setattr(section, key, 0.0)
    config.return_dict = True
    return config


def select_attention(model_class: Any, spec: JobSpec) -> str | None:
    """Returns the value of `attn_implementation`. With None, transformers takes sdpa where the model has it."""
    if spec.attention == "flash":
        if spec.precision in ("fp32", "tf32"):
            raise ModelError("invalid_option", "FlashAttention requires a 16-bit --precision")
        if not any(getattr(model_class, key, False) for key in ("_supports_flash_attn", "_supports_flash_attn_2")):
            raise ModelError("invalid_option", f"{model_class.__name__} does not support FlashAttention")
        return FLASH_ATTENTION
    configured = spec.config.get("attn_implementation") or spec.config.get("_attn_implementation")
    return "eager" if "eager" in (spec.attention, configured) else None


def build_diffusers_model(spec: JobSpec, dtype: torch.dtype) -> Any:
    name = spec.config["_class_name"]
    if name != "FluxTransformer2DModel":
        raise ModelError("unsupported_model", f"{name} is a diffusers model; only FluxTransformer2DModel is supported")
    if spec.attention != "sdpa":
        raise ModelError("invalid_option", f"{name} supports only --attention sdpa")
    import diffusers

    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return getattr(diffusers, name).from_config(spec.config)
    finally:
        torch.set_default_dtype(previous_dtype)


def build_model(spec: JobSpec, dtype: torch.dtype, assumptions: dict[str, str]) -> tuple[Any, bool]:
    """Returns the model and whether its head is assumed. Adds to `assumptions`, which maps ids to texts."""
    validate_sizes(spec.config)
    if "_class_name" in spec.config:
        return build_diffusers_model(spec, dtype), False
    config_class, model_class, is_head_assumed = resolve_classes(spec, assumptions)
    config = load_config(config_class, spec, assumptions)
    # As in the Auto classes, a text model is built from the text section of a multimodal config.
    if model_class.config_class is type(getattr(config, "text_config", None)):
        config = config.text_config
    if model_class.__name__.endswith("SequenceClassification") and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0  # These heads reject a batch of several samples without one.
    attention = select_attention(model_class, spec)
    if attention == FLASH_ATTENTION and not transformers.utils.is_flash_attn_2_available():
        raise ModelError("missing_package", "--attention flash requires the package flash-attn", "flash-attn")
    model = model_class._from_config(config, dtype=dtype, attn_implementation=attention)
    model.tie_weights()
    return model, is_head_assumed


def find_block_stacks(model: Any) -> list[list[torch.nn.Module]]:
    """Returns the outermost lists of transformer blocks, such as an encoder's and a decoder's."""
    unit_names = {name for module in model.modules() for name in vars(module).get("_no_split_modules") or ()}
    unit_names.update(getattr(model, "_no_split_modules", None) or ())
    stacks: list[list[torch.nn.Module]] = []
    known_blocks: set[torch.nn.Module] = set()

    def is_block(module: torch.nn.Module) -> bool:
        name = type(module).__name__
        return name in unit_names or hasattr(module, "gradient_checkpointing") or name.endswith(("Layer", "Block"))

    def visit_module(module: torch.nn.Module) -> None:
        children = list(module.children())
        if isinstance(module, torch.nn.ModuleList) and any(map(is_block, children)):
            blocks = [child for child in children if child not in known_blocks]
            known_blocks.update(blocks)
            stacks.extend([blocks] if blocks else [])
            return
        for child in children:
            visit_module(child)

    visit_module(model)
    return stacks
