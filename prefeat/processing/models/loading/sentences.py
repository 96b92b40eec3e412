"""Read what a sentence-transformers model does before and after its transformer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from prefeat.common.errors import UsageError
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.loading.files import Files

_MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TEXT_SETTINGS = "sentence_bert_config.json"
# In the order in which that library joins them.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_FREE = {"max_seq_length", "do_lower_case", "in_features", "out_features", "bias", "activation_function"}
_USUAL: dict[str, list[object]] = {
    "transformer_task": ["feature-extraction"],
    "modality_config": [{"text": {"method": "forward", "method_output_name": "last_hidden_state"}}],
    "module_input_name": ["sentence_embedding"],
    "module_output_name": ["sentence_embedding", "token_embeddings"],
}


class Dense(NamedTuple):
    weights: str
    """The file's name."""
    activation: str
    """A class of `torch.nn`."""


@dataclass(frozen=True)
class SentenceRecipe:
    files: Files
    sha256: str
    prompt: str
    """What goes before every text."""
    lower_case: bool
    pooling: list[str]
    steps: list[Dense | None]
    """After the pooling. None scales to unit length."""
    width: int | None
    """How many of the leading values are kept."""


def is_sentence_model(checkpoint: Checkpoint) -> bool:
    files = checkpoint.holder(_MODULES)
    kind = files.settings(_MODEL_SETTINGS).get("model_type", "SentenceTransformer")
    return files.has(_MODULES) and kind == "SentenceTransformer"


def trained_length(checkpoint: Checkpoint) -> object:
    """The most tokens that sentence-transformers gives the model, if its files say."""
    return checkpoint.holder(_MODULES).settings(_TEXT_SETTINGS).get("max_seq_length")


def read_recipe(checkpoint: Checkpoint) -> SentenceRecipe:
    files = checkpoint.holder(_MODULES)
    try:
        return _read(files)
    except UsageError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"The sentence_embedding of {files.name} cannot be computed here: {error!r}. Ask for other "
            "--outputs, or write a teacher of your own."
        ) from error


def _read(files: Files) -> SentenceRecipe:
    listed = files.read_json(_MODULES)
    kinds = [module["type"].rpartition(".")[2] for module in listed]
    known = all(module["type"].startswith("sentence_transformers.") for module in listed)
    if not known or kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ValueError(f"its modules are {kinds}")
    folders = [module["path"] for module in listed]
    if folders[0] or not all(folder.replace("_", "").isalnum() for folder in folders[1:]):
        raise ValueError(f"its modules lie in {folders}")
    dense = [folder for folder, kind in zip(folders, kinds, strict=True) if kind == "Dense"]
    names = [f"{folder}/config.json" for folder in [folders[1], *dense]]
    names += [f"{folder}/model.safetensors" for folder in dense]
    files.fetch(names)

    model, text = files.settings(_MODEL_SETTINGS), _usual(files.settings(_TEXT_SETTINGS))
    pooling = files.settings(names[0])
    prompt = model["prompts"][name] if (name := model.get("default_prompt_name")) else ""
    if prompt and not pooling.get("include_prompt", True):
        raise ValueError("it leaves its prompt out of the pooling")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not set(modes) <= set(_POOLING_FLAGS.values()):
        raise ValueError(f"it pools by {modes}")
    return SentenceRecipe(
        files,
        files.pin([_MODULES, *names, *filter(files.has, [_MODEL_SETTINGS, _TEXT_SETTINGS])]),
        prompt,
        bool(text.get("do_lower_case")),
        modes,
        [_dense(files, folder) if folder in dense else None for folder in folders[2:]],
        model.get("truncate_dim"),
    )


def _dense(files: Files, folder: str) -> Dense:
    activation = _usual(files.settings(f"{folder}/config.json")).get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn."):
        raise ValueError(f"it has the activation {activation}")
    return Dense(f"{folder}/model.safetensors", activation.rpartition(".")[2])


def _usual(settings: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        if value and key not in _FREE and value not in _USUAL.get(key, ()):
            raise ValueError(f"it sets {key} to {value}")
    return settings
