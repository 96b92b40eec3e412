"""Save tiny Hugging Face models with random weights. Each function returns the folder, and needs no network.

All have 3 blocks of width 16. Keyword arguments change the model's config.
"""

import json
from contextlib import ExitStack
from pathlib import Path

BLOCKS, WIDTH = 3, 16
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "num_attention_heads": 2}


def save_model(folder, model_type, *, auto="AutoModel", seed=0, **config):
    """Any architecture, with no processor or tokenizer."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = getattr(transformers, auto).from_config(
            transformers.AutoConfig.for_model(model_type, **config)
        )
    model.save_pretrained(folder)
    return Path(folder)


def save_image_model(folder, *, seed=0, **config):
    """A DINOv2 that crops to 32x32 and gives 17 tokens an image."""
    sizes = _SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
    return save_processor(save_model(folder, "dinov2", seed=seed, **sizes | config))


def save_video_model(folder, *, seed=0, **config):
    """A V-JEPA2 that crops to 32x32 and gives 16 tokens for each 2 frames. Its own clip length is 4."""
    sizes = _SIZES | {"crop_size": 32, "patch_size": 8, "frames_per_clip": 4, "initializer_range": 0.2}
    predictor = {"pred_hidden_size": 8, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    folder = save_model(folder, "vjepa2", seed=seed, **sizes | predictor | config)
    settings = {"video_processor_type": "VJEPA2VideoProcessor", "crop_size": {"height": 32, "width": 32}}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def save_language_model(folder, *, model_type="llama", auto="AutoModelForCausalLM", seed=0, **config):
    """A Llama for up to 64 tokens, with one K/V head of width 8. See `save_tokenizer` for its tokens."""
    sizes = _SIZES | {"intermediate_size": 32, "num_key_value_heads": 1, "initializer_range": 0.2}
    tokens = {"vocab_size": 258, "max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 1}
    return save_tokenizer(save_model(folder, model_type, auto=auto, seed=seed, **sizes | tokens | config))


def save_processor(folder, **settings):
    """DINOv2's kind of image processor: short side to 36, centre crop of 32."""
    defaults = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 36}, "crop_size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(defaults | settings))
    return folder


def save_tokenizer(folder):
    """A tokenizer of 258 ids that gives a start token, then one token for each UTF-8 byte."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    return folder


def run_teacher(teacher, path, inputs):
    """Build `inputs`, a dict from case to a path or a text, as one batch. Returns the store."""
    import prefeat as pf

    store = pf.create(path, {"case": list(inputs), **teacher.dimensions})
    teacher.load("cpu")
    batch = [teacher.prepare({"case": case, teacher.columns[0]: value}) for case, value in inputs.items()]
    with store.writer(teacher.stage) as writer, ExitStack() as stack:
        teacher.extract(batch, [stack.enter_context(writer.record(case=case)) for case in inputs])
    return pf.open(path)
