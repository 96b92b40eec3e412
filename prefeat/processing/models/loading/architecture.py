"""Make a transformers model, with or without its weights, and find the part to run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import nn
from transformers.models.auto.auto_factory import _get_model_class

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.checkpoint import TIMM, Checkpoint
from prefeat.processing.models.loading.files import Files
from prefeat.processing.models.taps import Taps


def read_config(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.config["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"The model {checkpoint.name} has the type {model_type!r}, which transformers "
            f"{transformers.__version__} does not know. Code that comes with a model is never run: "
            "upgrade transformers, or write a teacher of your own."
        )
    if model_type == TIMM:
        import_module("timm")  # transformers would blame the config for its absence.
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    # A config may name kernels to download and run.
    config._attn_implementation = config._experts_implementation = None  # noqa: SLF001
    return config


def model_class(checkpoint: Checkpoint, config: Any, taps: Taps) -> Any:
    """The bare model, unless the taps need a head, or an adapter names its layers as under one."""
    if taps.next_tokens or checkpoint.adapter_config.get("task_type") == "CAUSAL_LM":
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if taps.need_head and not config.is_encoder_decoder:
        timm = checkpoint.config["model_type"] == TIMM
        for name in ["TimmWrapperForImageClassification"] if timm else config.architectures or ():
            if getattr(found := getattr(transformers, name, None), "config_class", None) is type(config):
                return found
    # For T5 this leaves out the decoder, which an encoder's checkpoint does not hold.
    for mapping in (transformers.MODEL_FOR_TEXT_ENCODING_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return _get_model_class(config, mapping)
    raise ValueError(f"it has no bare model of the type {config.model_type!r}")


def _class_and_config(checkpoint: Checkpoint, taps: Taps) -> tuple[Any, Any]:
    config = read_config(checkpoint)
    chosen = model_class(checkpoint, config, taps)
    # The language model inside a multimodal one, as transformers' auto classes choose it.
    inner = chosen.config_class is config.sub_configs.get("text_config")
    return chosen, config.get_text_config() if inner else config


def skeleton(checkpoint: Checkpoint, taps: Taps) -> Any:
    """The model on the meta device, where it has shapes and no values."""
    with loading(checkpoint), torch.device("meta"):
        chosen, config = _class_and_config(checkpoint, taps)
        return chosen._from_config(config, dtype=torch.float32).eval()  # noqa: SLF001


class Loaded(NamedTuple):
    model: Any
    missing: dict[str, torch.Tensor]
    """The weights that the checkpoint lacks. They hold NaN, so that no use of one can go unseen."""


def pretrained(
    checkpoint: Checkpoint, taps: Taps, *, precision: str, device: str, unused: Sequence[str]
) -> Loaded:
    """Read all but the `unused` layers straight onto `device`, or with "auto" over all visible GPUs."""
    checkpoint.verify()
    with loading(checkpoint):
        chosen, config = _class_and_config(checkpoint, taps)
        left_out: dict[str, nn.Module] = {}
        # An adapter is matched against the whole model.
        lean = chosen if checkpoint.adapter else _without(chosen, unused, left_out)
        model, report = lean.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=getattr(torch, precision),
            device_map=device,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        state = model.state_dict(keep_vars=True)
        lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        missing = {
            name: state[name] for name in sorted(lacking & state.keys()) if state[name].is_floating_point()
        }
        for weight in missing.values():
            weight.data.fill_(torch.nan)
        for name, layer in left_out.items():  # Still on the meta device. Some models look at every layer.
            model.set_submodule(name, layer)
        if checkpoint.adapter:
            _add_adapter(model, checkpoint.adapter, whole=taps.need_head or taps.next_tokens)
    checkpoint.verify()
    return Loaded(model.eval().requires_grad_(False), missing)


def _without(whole: Any, layers: Sequence[str], left_out: dict[str, nn.Module]) -> Any:
    """A model class that moves these layers to `left_out` before loading, so that they take no memory."""

    def make(self: Any, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)
        for name in layers:
            left_out[name] = self.get_submodule(name)
            self.set_submodule(name, nn.Module())

    # transformers looks a model's weight names and abilities up by these two names.
    return type(whole.__name__, (whole,), {"__init__": make, "__module__": whole.__module__})


def _add_adapter(model: Any, adapter: Files, *, whole: bool) -> None:
    """Left unmerged, as in a direct call: merging rounds a small update away in 16 bits."""
    report = model.load_adapter(str(adapter.folder), use_safetensors=True)
    # A head that was trained along is of no use unless its output is asked for.
    in_model = {model.base_model_prefix, *dict(model.named_children())}
    unplaced = [key for key in report.unexpected_keys if whole or key.partition(".")[0] in in_model]
    if wrong := sorted([*report.missing_keys, *unplaced]):
        raise UsageError(
            f"The adapter {adapter.name} does not fit its model, {type(model).__name__}: "
            f"{len(wrong)} weights are missing or have no place, such as {', '.join(wrong[:3])}."
        )


def find_tower(model: Any, modality: str) -> Any:
    """The part of `model` that takes "text" or "vision": half of CLIP, T5's encoder, or all but the head."""
    if is_dual(model):
        return getattr(model, f"{modality}_model")
    if model.config.is_encoder_decoder and modality == "text":
        return model.get_encoder()
    if model.base_model is model or not isinstance(model.base_model, transformers.PreTrainedModel):
        return model
    # The head of OPT calls the decoder inside its bare model, and never that model itself.
    return getattr(model.base_model, "decoder", model.base_model)


def is_dual(model: Any) -> bool:
    return hasattr(model, "vision_model") and hasattr(model, "text_model")


def is_causal(config: Any) -> bool:
    """Whether this is a decoder-only language model. BERT has a causal class too, for use as a decoder."""
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (
        masked or config.is_encoder_decoder
    )


@contextmanager
def loading(checkpoint: Files) -> Iterator[None]:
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
