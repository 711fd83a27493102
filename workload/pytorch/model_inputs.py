"""Makes the training batch that needs the most memory: samples of full length, with labels and a padding mask."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from job_spec import JobSpec, ModelError
from model_builder import iterate_configs, list_forward_parameters
from torch import Tensor

Batch = dict[str, Any]

MAX_DEFAULT_SEQ_LEN = 2048
DEFAULT_IMAGE_SIZE = 224
DEFAULT_VARIABLE_IMAGE_SIZE = 448
DEFAULT_AUDIO_FRAME_COUNT = 1500
AUDIO_FRAMES_PER_SECOND = 50
AUDIO_SAMPLES_PER_FRAME = 320
AUDIO_FRAMES_PER_LABEL = 3
FLUX_IMAGE_SIZE, FLUX_PIXELS_PER_TOKEN, FLUX_SEQ_LEN = 1024, 16, 512


def get_first_attribute(config: Any, *names: str, default: Any = None) -> Any:
    """Returns the first of the attributes `names` that is set, reducing a (height, width) pair to its maximum."""
    value = next((value for name in names if (value := getattr(config, name, None)) is not None), default)
    return max(value) if isinstance(value, (list, tuple)) else value


def count_elements(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else sum(map(count_elements, value))


class InputFactory:
    """Resolves the input sizes of `model`, and makes batches on the current default device."""

    def __init__(self, model: Any, spec: JobSpec, dtype: torch.dtype, assumptions: dict[str, str]) -> None:
        self.model, self.spec, self.dtype, self.assumptions = model, spec, dtype, assumptions
        self.config, self.class_name = model.config, type(model).__name__
        self.accepted = list_forward_parameters(model)
        self.seq_len: int | None = None
        self.image_size: int | None = None
        self.description = ""  # Set if the sizes are not a count of tokens or pixels.
        self.has_padding_mask = False
        self.has_variable_image_size = False
        self.image_token_count = 0
        main_input = getattr(model, "main_input_name", None)
        if "img_ids" in self.accepted:
            self.seq_len, self.image_size = spec.seq_len or FLUX_SEQ_LEN, spec.image_size or FLUX_IMAGE_SIZE
            self.has_variable_image_size = True
            self.make_batch = self.make_flux_batch
            assumptions["precomputed_latents"] = "precomputed latents and text embeddings, without their encoders"
        elif main_input in ("input_values", "input_features") and main_input in self.accepted:
            self.resolve_audio()
            self.make_batch = self.make_audio_batch
        elif "input_ids" in self.accepted:
            self.resolve_text()
            self.resolve_embedded_image()
            self.make_batch = self.make_text_batch
        elif "pixel_values" in self.accepted:
            self.resolve_image()
            self.make_batch = self.make_image_batch
        else:
            raise ModelError("unsupported_model", f"{self.class_name} takes neither tokens, images nor audio")
        if spec.seq_len and not self.seq_len:
            raise ModelError("invalid_option", f"--seq-len does not apply to the inputs of {self.class_name}")
        if spec.image_size and not self.image_size:
            raise ModelError("invalid_option", f"--image-size does not apply to the inputs of {self.class_name}")

    def resolve_seq_len(self) -> None:
        config = self.text_config = self.config.get_text_config()
        limit = get_first_attribute(config, "max_target_positions", "max_position_embeddings", "n_positions")
        limit = limit if isinstance(limit, int) and limit > 0 else None
        has_position_table = False
        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.Embedding) and ("position" in name or name.endswith("wpe")):
                # BART's table has two extra rows, and RoBERTa's positions start after the padding index.
                if limit and 0 <= module.num_embeddings - limit <= 2 and "vision" not in name:
                    has_position_table = True
                    first_position = 0 if module.padding_idx is None else module.padding_idx + 1
                    limit = min(limit, module.num_embeddings - first_position)
        self.seq_len = self.spec.seq_len or min(limit or MAX_DEFAULT_SEQ_LEN, MAX_DEFAULT_SEQ_LEN)
        if has_position_table and self.seq_len > limit:
            raise ModelError("invalid_option", f"--seq-len {self.seq_len} exceeds the model's {limit} positions")

    def resolve_text(self) -> None:
        self.resolve_seq_len()
        self.has_padding_mask = not self.spec.packed and "attention_mask" in self.accepted

    def resolve_image(self) -> None:
        config = self.vision_config = getattr(self.config, "encoder", self.config)
        configured_size = get_first_attribute(config, "image_size", default=DEFAULT_IMAGE_SIZE)
        self.image_size = self.spec.image_size or configured_size
        self.has_variable_image_size = not hasattr(config, "patch_size")
        if self.config.is_encoder_decoder and "decoder_input_ids" in self.accepted:
            self.resolve_seq_len()

    def resolve_audio(self) -> None:
        if self.config.is_encoder_decoder and "labels" in self.accepted:
            self.resolve_seq_len()
            self.frame_count = get_first_attribute(
                self.config, "max_source_positions", default=DEFAULT_AUDIO_FRAME_COUNT
            )
            label_description = f" and {self.seq_len:,} tokens"
        else:
            fixed_count = getattr(self.config, "max_source_positions", None) if self.is_whisper() else None
            self.seq_len = None if fixed_count else self.spec.seq_len or DEFAULT_AUDIO_FRAME_COUNT
            self.frame_count, label_description = fixed_count or self.seq_len, ""
        self.description = f"{self.frame_count / AUDIO_FRAMES_PER_SECOND:g} s of audio{label_description}"
        self.has_padding_mask = not self.spec.packed and "attention_mask" in self.accepted and not self.is_whisper()

    def is_whisper(self) -> bool:
        return bool(self.config.model_type == "whisper")

    def resolve_embedded_image(self) -> None:
        """Gives each sample of a vision-language model one image."""
        config = self.vision_config = getattr(self.config, "vision_config", None)
        if self.accepted & {"input_features", "input_values"} and getattr(self.config, "audio_config", None):
            self.assumptions["no_audio"] = "samples without audio"
        if config is None or "pixel_values" not in self.accepted:
            return
        self.image_token_id = get_first_attribute(self.config, "image_token_id", "image_token_index")
        self.has_variable_image_size = bool(self.accepted & {"image_grid_thw", "image_position_ids"})
        configured_size = get_first_attribute(config, "image_size", default=DEFAULT_IMAGE_SIZE)
        self.image_size = self.spec.image_size or configured_size
        if self.has_variable_image_size:
            merge_size = get_first_attribute(config, "spatial_merge_size", "pooling_kernel_size", default=1)
            pixels_per_token = config.patch_size * merge_size
            default_size = DEFAULT_VARIABLE_IMAGE_SIZE
            if token_count := getattr(self.config, "vision_soft_tokens_per_image", None):
                default_size = math.ceil(math.sqrt(token_count)) * pixels_per_token  # The processor scales up to it.
            side_token_count = math.ceil((self.spec.image_size or default_size) / pixels_per_token)
            self.image_size, self.image_token_count = side_token_count * pixels_per_token, side_token_count**2
        elif self.image_token_id is not None and "cross_attention_mask" not in self.accepted:
            self.image_token_count = self.count_image_tokens()
            if self.image_token_count == 0:
                self.image_size = None
                self.assumptions["no_images"] = "samples without images, whose format for this model is unknown"
                return
        if self.image_token_count + 2 > (self.seq_len or 0):
            if self.spec.seq_len:
                message = f"an image takes {self.image_token_count} tokens, so --seq-len must be at least 2 more"
                raise ModelError("invalid_option", message)
            self.seq_len = self.image_token_count + (self.seq_len or 0)
        tokens = f", as {self.image_token_count:,} of its tokens" if self.image_token_count else ""
        self.assumptions["one_image"] = f"one {self.image_size} x {self.image_size} image in each sample{tokens}"

    def count_image_tokens(self) -> int:
        """Runs the vision encoder on one image. Returns 0 if the model does not accept the usual image format."""
        owner = self.model.base_model if hasattr(self.model.base_model, "get_image_features") else self.model
        arguments = self.make_pixels(1)
        if strategy := getattr(self.vision_config, "vision_feature_select_strategy", None):
            arguments["vision_feature_select_strategy"] = strategy  # Llama 4 has no default for it.
            if "vision_feature_layer" in inspect.signature(owner.get_image_features).parameters:
                arguments["vision_feature_layer"] = -1
        try:
            with torch.no_grad():
                features = owner.get_image_features(**arguments)
        except torch.cuda.OutOfMemoryError:  # A subclass of RuntimeError.
            raise
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return 0
        if isinstance(features, dict):
            features = features.get("pooler_output", features.get("last_hidden_state"))
        row = features
        while not isinstance(row, Tensor):
            row = row[0]
        return count_elements(features) // int(row.shape[-1])

    def make_pixels(self, batch_size: int) -> Batch:
        config, size = self.vision_config, self.image_size or 0
        channel_count = get_first_attribute(config, "num_channels", "in_channels", "in_chans", default=3)
        if "aspect_ratio_ids" in self.accepted:  # Mllama pads each image to the maximum number of tiles.
            tiles = batch_size, 1, config.max_num_tiles
            return {
                "pixel_values": torch.randn(*tiles, channel_count, size, size, dtype=self.dtype),
                "aspect_ratio_ids": torch.ones(batch_size, 1, dtype=torch.long),
                "aspect_ratio_mask": torch.ones(tiles, dtype=torch.long),
                "cross_attention_mask": torch.ones(batch_size, self.seq_len or 0, *tiles[1:], dtype=torch.long),
            }
        if not self.accepted & {"image_grid_thw", "image_position_ids"}:
            image_counts = [config.num_frames] if getattr(config, "num_frames", None) else []
            if "pixel_attention_mask" in self.accepted:  # The Idefics family has a dimension for the images.
                image_counts = [1]
            pixels = torch.randn(batch_size, *image_counts, channel_count, size, size, dtype=self.dtype)
            sizes = {"image_sizes": torch.full((batch_size, 2), size)} if config.model_type == "pixtral" else {}
            if hasattr(self.config, "image_grid_pinpoints"):  # LLaVA-NeXT: a thumbnail, and the largest grid of tiles.
                height, width = max(self.config.image_grid_pinpoints, key=math.prod)
                tile_count = 1 + (height // size) * (width // size)
                pixels = torch.randn(batch_size, tile_count, channel_count, size, size, dtype=self.dtype)
                sizes = {"image_sizes": torch.tensor([[height, width]] * batch_size)}
            return {"pixel_values": pixels, **sizes}
        side = size // config.patch_size
        patch_values = channel_count * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        pixels = torch.randn(batch_size, side * side, patch_values, dtype=self.dtype)
        if "image_grid_thw" in self.accepted:
            grids = torch.tensor([[1, side, side]] * batch_size)
            return {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": grids}
        patches = torch.arange(side * side)
        positions = torch.stack([patches % side, patches // side], -1)
        return {"pixel_values": pixels, "image_position_ids": positions.repeat(batch_size, 1, 1)}

    def make_token_ids(self, batch_size: int, length: int) -> Tensor:
        """Returns random ids, none of which has a special meaning in the config."""
        special_ids = {
            value
            for config in iterate_configs(self.config)
            for key, value in vars(config).items()
            if key.endswith(("_id", "token_index")) and isinstance(value, int)
        }
        vocab_size = getattr(self.config.get_text_config(), "vocab_size", None) or 2
        ids = [token_id for token_id in range(1, min(vocab_size, 1000)) if token_id not in special_ids] or [0]
        return torch.tensor(ids)[torch.randint(len(ids), (batch_size, length))]

    def make_padding_mask(self, batch_size: int, length: int, padding_length: int) -> Batch:
        if not self.has_padding_mask:
            return {}
        mask = torch.ones(batch_size, length, dtype=torch.long)
        mask[:, length - min(padding_length, length - 1) :] = 0
        return {"attention_mask": mask}

    def prefers_unpadded_samples(self) -> bool:
        """Without padding, sdpa receives grouped keys. In fp32 only its unfused kernel, the worst case, takes them."""
        config = self.text_config
        head_count, key_head_count = (vars(config).get(f"num_{kind}_heads", 0) for kind in ("attention", "key_value"))
        is_grouped = isinstance(key_head_count, int) and isinstance(head_count, int) and 0 < key_head_count < head_count
        return is_grouped and self.spec.precision in ("fp32", "tf32") and config._attn_implementation == "sdpa"

    def make_class_labels(self, batch_size: int) -> Batch:
        label_count = self.config.num_labels
        if getattr(self.config, "problem_type", None) == "multi_label_classification":
            return {"labels": torch.zeros(batch_size, label_count, dtype=self.dtype)}
        if label_count == 1 or getattr(self.config, "problem_type", None) == "regression":
            return {"labels": torch.zeros(batch_size, label_count, dtype=self.dtype).squeeze(1)}
        return {"labels": torch.randint(label_count, (batch_size,))}

    def make_text_batch(self, batch_size: int) -> Batch:
        length = self.seq_len or 0
        if self.class_name.endswith("MultipleChoice"):
            raise ModelError("unsupported_model", f"the config of {self.class_name} lacks the number of choices")
        token_ids = self.make_token_ids(batch_size, length)
        padding_length = 0 if self.prefers_unpadded_samples() else 1
        batch = {"input_ids": token_ids, **self.make_padding_mask(batch_size, length, padding_length)}
        if self.class_name.endswith("SequenceClassification"):
            if self.config.is_encoder_decoder:  # These heads classify the end-of-sequence token.
                token_ids[:, max(length - 2, 0)] = self.config.eos_token_id
            batch |= self.make_class_labels(batch_size)
        elif "start_positions" in self.accepted:
            batch |= {key: torch.zeros(batch_size, dtype=torch.long) for key in ("start_positions", "end_positions")}
        elif self.class_name.endswith("TokenClassification"):
            batch["labels"] = torch.randint(self.config.num_labels, (batch_size, length))
        elif "labels" in self.accepted:
            batch["labels"] = token_ids.clone()
            if "next_sentence_label" in self.accepted:
                batch["next_sentence_label"] = torch.zeros(batch_size, dtype=torch.long)
        elif "return_loss" in self.accepted:
            batch["return_loss"] = True
        if self.image_size:
            batch |= self.make_pixels(batch_size)
        if self.image_token_count:
            token_ids[:, 1 : 1 + self.image_token_count] = self.image_token_id
            for key in sorted(self.accepted & {"mm_token_type_ids", "token_type_ids"}):
                batch[key] = (token_ids == self.image_token_id).long()
        elif "token_type_ids" in self.accepted and hasattr(self.config, "vision_config"):
            batch["token_type_ids"] = torch.zeros_like(token_ids)
        return batch

    def make_image_batch(self, batch_size: int) -> Batch:
        batch, size = self.make_pixels(batch_size), self.image_size or 0
        if self.seq_len:
            return {**batch, "labels": self.make_token_ids(batch_size, self.seq_len)}
        if self.class_name.endswith("SemanticSegmentation"):
            return {**batch, "labels": torch.zeros(batch_size, size, size, dtype=torch.long)}
        if self.class_name.endswith("Classification"):
            return batch | self.make_class_labels(batch_size)
        if "labels" in self.accepted:
            raise ModelError("unsupported_model", f"the format of the labels of {self.class_name} is unknown")
        return batch

    def make_audio_batch(self, batch_size: int) -> Batch:
        config, frame_count = self.config, self.frame_count
        feature_count = get_first_attribute(
            config, "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins"
        )
        if self.is_whisper():
            shape = [feature_count, 2 * frame_count]
        elif self.model.main_input_name == "input_values" and not hasattr(config, "frequency_stride"):
            shape = [(frame_count + 1) * AUDIO_SAMPLES_PER_FRAME - 1]
        elif feature_count and not hasattr(config, "frequency_stride"):
            shape = [frame_count, feature_count]
        else:
            raise ModelError("unsupported_model", f"the format of the audio features of {self.class_name} is unknown")
        batch = {self.model.main_input_name: torch.randn(batch_size, *shape, dtype=self.dtype)}
        batch |= self.make_padding_mask(batch_size, shape[0], shape[0] // frame_count)
        if self.class_name.endswith("Classification"):
            return batch | self.make_class_labels(batch_size)
        if "labels" in self.accepted:
            is_ctc = not config.is_encoder_decoder
            label_count = max(frame_count // AUDIO_FRAMES_PER_LABEL, 1) if is_ctc else self.seq_len or 0
            batch["labels"] = self.make_token_ids(batch_size, label_count)
        return batch

    def make_flux_batch(self, batch_size: int) -> Batch:
        config, seq_len = self.config, self.seq_len or 0
        patch_count = math.ceil((self.image_size or 0) / FLUX_PIXELS_PER_TOKEN) ** 2
        shapes = {
            "hidden_states": (batch_size, patch_count, config.in_channels),
            "encoder_hidden_states": (batch_size, seq_len, config.joint_attention_dim),
            "pooled_projections": (batch_size, config.pooled_projection_dim),
            "timestep": (batch_size,),
            "img_ids": (patch_count, 3),
            "txt_ids": (seq_len, 3),
            **({"guidance": (batch_size,)} if config.guidance_embeds else {}),
        }
        return {key: torch.rand(shape, dtype=self.dtype) for key, shape in shapes.items()}
