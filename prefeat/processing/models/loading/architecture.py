"""Make a transformers model, with or without its weights, and find the part and the blocks to run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import nn

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint


def read_config(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.config["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"The model {checkpoint.name} has the type {model_type!r}, which transformers "
            f"{transformers.__version__} does not know. Code that comes with a model is never run: "
            "upgrade transformers, or write a teacher of your own."
        )
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    # A config may name kernels to download and run.
    config._attn_implementation = config._experts_implementation = None  # noqa: SLF001
    return config


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model on the meta device, where it has shapes and no values."""
    with loading(checkpoint), torch.device("meta"):
        config = read_config(checkpoint)
        return _auto_class(config).from_config(config, trust_remote_code=False, dtype=torch.float32).eval()


def pretrained(checkpoint: Checkpoint, *, precision: str, head: bool) -> tuple[Any, set[str]]:
    """The model on the CPU, with its language head if asked, and the names of the weights that it lacks."""
    checkpoint.verify()
    with loading(checkpoint):
        config = read_config(checkpoint)
        auto_class: Any = transformers.AutoModelForCausalLM if head else _auto_class(config)
        model, report = auto_class.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=getattr(torch, precision),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    checkpoint.verify()
    return model.eval(), {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def find_tower(model: Any, modality: str) -> Any:
    """The part of `model` that takes "text" or "vision": half of CLIP, the encoder of T5, or all of it."""
    if hasattr(model, "vision_model") and hasattr(model, "text_model"):
        return getattr(model, f"{modality}_model")
    return model.get_encoder() if model.config.is_encoder_decoder and modality == "text" else model


def find_blocks(tower: Any, name: str) -> nn.ModuleList:
    """The list of layers that has the length the config states, if it states one, and the most weights."""
    depth = getattr(tower.config, "num_hidden_layers", None)
    stacks = [
        (parent, child)
        for parent in tower.modules()
        for child in parent.children()
        if isinstance(child, nn.ModuleList) and len(child) > 0 and depth in (None, len(child))
    ]
    if stacks:
        parent, largest = max(stacks, key=lambda stack: sum(p.numel() for p in stack[1].parameters()))
        # Parallel lists, as in XLM, hold the pieces of each block, and no module gives a block's output.
        if sum(other is parent and len(child) == len(largest) for other, child in stacks) == 1:
            return largest
    raise UsageError(
        f"The model {name} ({type(tower).__name__}) keeps no single list of separate blocks, "
        "so their outputs cannot be told apart. Write a teacher of your own for it."
    )


def is_causal(config: Any) -> bool:
    """Whether this is a decoder-only language model. BERT has a causal class too, for use as a decoder."""
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (
        masked or config.is_encoder_decoder
    )


def _auto_class(config: Any) -> Any:
    # For T5 this leaves out the decoder, which an encoder's checkpoint does not hold.
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


@contextmanager
def loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Silence transformers' report of unused heads, since the caller checks weights, and name failures."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except UsageError:
        raise
    except (ImportError, OSError, SafetensorError, StrictDataclassError, ValueError) as error:
        raise UsageError(f"transformers cannot load the model {checkpoint.name}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
