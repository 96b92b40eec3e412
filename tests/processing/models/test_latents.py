"""The latent teachers and their crops, against direct calls of diffusers and transformers."""

import json
import pickle
import subprocess
import sys

import diffusers
import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from clips import write_clip
from diffusers.image_processor import VaeImageProcessor
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from tiny_models import save_image_model, save_model, save_processor
from torch.testing import assert_close

import prefeat as pf
from prefeat.cli import main
from prefeat.common.errors import ContractError, UsageError
from prefeat.processing.models.preparing.crops import Crops
from prefeat.processing.video import decode_window

SD_VAE, T5 = "stabilityai/sd-vae-ft-mse", "google-t5/t5-small"
SMALL = {"resolution": 32, "bucket_step": 16}
# A picture's (height, width), the size that it is resized to, and its crop at the SMALL settings.
PICTURES = {
    "square.png": ((50, 53), (32, 34), (0, 1, 32, 32)),
    "wide.png": ((40, 173), (16, 69), (0, 2, 16, 64)),
    "tall.png": ((30, 10), (64, 21), (0, 2, 64, 16)),
    "again.png": ((100, 80), (40, 32), (4, 0, 32, 32)),
}
_BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
AUTOENCODERS = {
    "AutoencoderKL": _BLOCKS | {"block_out_channels": [8, 8, 8], "norm_num_groups": 4, "shift_factor": 0.1},
    "AutoencoderTiny": {"encoder_block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4},
    "AutoencoderKLWan": {"base_dim": 3, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    "AutoencoderKLLTXVideo": {
        "latent_channels": 4,
        "block_out_channels": [8] * 4,
        "decoder_block_out_channels": [8] * 4,
        "layers_per_block": [1] * 5,
        "decoder_layers_per_block": [1] * 5,
        "patch_size": 1,
    },
}


def save_autoencoder(folder, name="AutoencoderKL", seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = getattr(diffusers, name)(**AUTOENCODERS[name]).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed, (name, (size, _, _)) in enumerate(PICTURES.items()):
        pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def cropped(picture, resized, crop):
    top, left, height, width = crop
    return picture.resize(resized[::-1], Image.LANCZOS).crop((left, top, left + width, top + height))


def crop_of(photos, name):
    with Image.open(photos / name) as picture:
        return cropped(picture, *PICTURES[name][1:])


def signed(pictures):
    return VaeImageProcessor(do_resize=False).preprocess(pictures)


def built(path, teacher, inputs):
    assert not pf.build(path, teacher, inputs, workers=0).failures
    return pf.open(path)


def command(*words):
    assert main(["build", *map(str, words), "--workers", "0"]) == 0


def cell(store, field, **key):
    return store[field].at(**key).torch()


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks`")  # from diffusers' own download
def test_sd_latents_and_t5_embeddings_match_direct_calls(photos, tmp_path):
    captions = {name: f"a {name} picture" + " of noise" * len(name) for name in PICTURES}
    for name, caption in captions.items():
        (photos / name).with_suffix(".txt").write_text(caption)
    exact = ("--dtype", "float32")
    command(photos, tmp_path / "s", "--model", SD_VAE, "--resolution", 32, "--bucket-step", 16, *exact)
    command(photos, tmp_path / "s", "--model", T5, "--stage", "t5", *exact)
    store = pf.open(tmp_path / "s")
    vae = diffusers.AutoencoderKL.from_pretrained(SD_VAE).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    t5 = transformers.T5EncoderModel.from_pretrained(T5)
    assert store.stages["features"].contract["scaling"] == {"scaling_factor": 0.18215}
    for name, (size, _, crop) in PICTURES.items():
        posterior = vae.encode(signed(crop_of(photos, name))).latent_dist
        assert_close(cell(store, "latent", case=name), posterior.mean[0], rtol=1e-3, atol=1e-3)
        assert_close(cell(store, "latent_std", case=name), posterior.std[0], rtol=1e-3, atol=0)
        assert tuple(cell(store, "crop", case=name).tolist()) == crop
        assert tuple(cell(store, "original_size", case=name).tolist()) == size
        text = tokenizer(captions[name], return_tensors="pt")
        direct = t5(**text).last_hidden_state[0]
        assert_close(cell(store, "t5_last_hidden_state", case=name), direct, rtol=1e-4, atol=1e-4)


def test_flip_encodes_the_mirrored_crop(photos, tmp_path):
    vae = save_autoencoder(tmp_path / "vae")
    store = built(
        tmp_path / "s", pf.LatentTeacher(tmp_path / "vae", flip=True, dtype="float32", **SMALL), photos
    )
    assert len(store.done()) == 2 * len(PICTURES)
    for name in PICTURES:
        crop = crop_of(photos, name)
        direct = vae.encode(signed([crop, ImageOps.mirror(crop)])).latent_dist.mean
        assert_close(cell(store, "latent", case=name), direct, rtol=1e-4, atol=1e-4)
    assert cell(store, "crop", case="wide.png").tolist() == [[0, 2, 16, 64], [0, 3, 16, 64]]


@pytest.mark.parametrize(
    ("model_type", "patch", "scale"), [("dinov2", 14, 14 / 16), ("vit", 8, 1), ("clip_vision_model", 16, 1)]
)
def test_a_second_stage_takes_the_very_same_crops(photos, tmp_path, model_type, patch, scale):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    folder = save_processor(
        save_model(tmp_path / "m", model_type, image_size=3 * patch, patch_size=patch, **sizes)
    )
    save_autoencoder(tmp_path / "vae")
    built(tmp_path / "s", pf.LatentTeacher(tmp_path / "vae", flip=True, **SMALL), photos)
    second = pf.ImageTeacher(folder, stage="repa", flip=True, dtype="float32", **SMALL)
    store, model = built(tmp_path / "s", second, photos), transformers.AutoModel.from_pretrained(folder)
    assert store.stages["repa"].contract["crops"] == store.stages["features"].contract["crops"]
    processor = transformers.BitImageProcessorPil.from_pretrained(folder, do_center_crop=False)
    for name in PICTURES:
        crop = crop_of(photos, name)
        size = {"height": int(crop.height * scale), "width": int(crop.width * scale)}
        pixels = processor([crop, ImageOps.mirror(crop)], size=size, return_tensors="pt").pixel_values
        direct = model(pixels, interpolate_pos_encoding=True).last_hidden_state
        assert_close(cell(store, "repa_last_hidden_state", case=name), direct, rtol=1e-4, atol=1e-4)


def test_a_batch_holds_one_bucket(photos, tmp_path):
    save_autoencoder(tmp_path / "vae")
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (40, 10)).save(photos / "turned.jpg", exif=exif)
    (photos / "broken.png").write_text("no picture")
    batches = []

    class Watched(pf.LatentTeacher):
        def extract(self, batch, records):
            batches.append({item.pixels.shape for item in batch})
            return super().extract(batch, records)

    report = pf.build(tmp_path / "s", Watched(tmp_path / "vae", **SMALL), photos, workers=0)
    assert {len(shapes) for shapes in batches} == {1}
    assert len(report.failures) == 1
    assert "broken.png" in str(report.failures)
    assert cell(pf.open(tmp_path / "s"), "latent", case="turned.jpg").shape == (4, 16, 4)


@pytest.mark.parametrize("name", ["AutoencoderKLWan", "AutoencoderKLLTXVideo", "AutoencoderKL"])
def test_several_clips_a_file_match_a_direct_call(tmp_path, name):
    vae = save_autoencoder(tmp_path / "vae", name)
    (tmp_path / "videos").mkdir()
    shapes = {"a.mp4": ((64, 48), (32, 43), (0, 5, 32, 32)), "b.mp4": ((32, 96), (64, 21), (0, 2, 64, 16))}
    for seed, (video, (size, _, _)) in enumerate(shapes.items()):
        write_clip(tmp_path / "videos" / video, frames=29, size=size, seed=seed)
    options = ("--resolution", 32, "--bucket-step", 16, "--frames", 9, "--clips", 3, "--dtype", "float32")
    command(tmp_path / "videos", tmp_path / "s", "--model", tmp_path / "vae", *options)
    store = pf.open(tmp_path / "s")
    for video, (_, resized, crop) in shapes.items():
        frames = decode_window(tmp_path / "videos" / video, 29).frames
        pixels = signed([cropped(Image.fromarray(frame), resized, crop) for frame in frames])
        for clip, window in enumerate([pixels[:9], pixels[10:19], pixels[20:]]):
            by_frame = name == "AutoencoderKL"
            posterior = vae.encode(window if by_frame else window.transpose(0, 1)[None]).latent_dist
            for field, values in [("latent", posterior.mean), ("latent_std", posterior.std)]:
                direct = values.transpose(0, 1) if by_frame else values[0]
                assert_close(cell(store, field, case=video, clip=clip), direct, rtol=1e-4, atol=1e-4)
    scaling = store.stages["features"].contract["scaling"]
    assert ("latents_mean" in scaling) == (name != "AutoencoderKL")


def test_an_image_model_takes_the_crops_of_a_clip(tmp_path):
    folder = save_image_model(tmp_path / "dino")
    clip = write_clip(tmp_path / "a.mp4", frames=2, size=(32, 96))
    teacher = pf.VideoTeacher(folder, frames=2, flip=True, dtype="float32", **SMALL)
    store = built(tmp_path / "s", teacher, [{"id": "a", "video": clip}])
    crops = [cropped(Image.fromarray(x), (64, 21), (0, 2, 64, 16)) for x in decode_window(clip, 2).frames]
    processor = transformers.BitImageProcessorPil.from_pretrained(
        folder, do_resize=False, do_center_crop=False
    )
    pixels = processor(list(map(ImageOps.mirror, crops)), return_tensors="pt").pixel_values
    direct = transformers.AutoModel.from_pretrained(folder)(pixels).last_hidden_state
    assert_close(cell(store, "last_hidden_state", case="a", flip=1), direct, rtol=1e-4, atol=1e-4)


def test_frames_that_the_autoencoder_would_drop_are_refused(tmp_path):
    save_autoencoder(tmp_path, "AutoencoderKLWan")
    with pytest.raises(UsageError, match="one more than a multiple"):
        pf.VideoLatentTeacher(tmp_path, frames=8, **SMALL)


def test_a_pipelines_video_autoencoder_takes_images(photos, tmp_path):
    vae = save_autoencoder(tmp_path / "pipeline" / "vae", "AutoencoderKLWan")
    (tmp_path / "pipeline" / "model_index.json").write_text('{"vae": ["diffusers", "AutoencoderKLWan"]}')
    options = ("--resolution", 32, "--max-aspect", 1, "--dtype", "float32")
    command(photos, tmp_path / "s", "--model", tmp_path / "pipeline", *options)
    store = pf.open(tmp_path / "s")
    assert not store.stages["features"].fields["latent"].ragged
    direct = vae.encode(signed(crop_of(photos, "again.png"))[:, :, None]).latent_dist.mean[0, :, 0]
    assert_close(cell(store, "latent", case="again.png"), direct, rtol=1e-4, atol=1e-4)


def test_nameless_bytes_in_a_table_are_taken_for_images(photos, tmp_path):
    vae = save_autoencoder(tmp_path / "vae")
    rows = [{"id": name, "image": {"bytes": (photos / name).read_bytes(), "path": None}} for name in PICTURES]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    options = ("--resolution", 32, "--bucket-step", 16, "--dtype", "float32")
    command(tmp_path / "train.parquet", tmp_path / "s", "--model", tmp_path / "vae", *options)
    direct = vae.encode(signed(crop_of(photos, "tall.png"))).latent_dist.mean[0]
    assert_close(cell(pf.open(tmp_path / "s"), "latent", case="tall.png"), direct, rtol=1e-4, atol=1e-4)


def test_an_autoencoder_without_a_posterior_stores_its_point(photos, tmp_path):
    vae = save_autoencoder(tmp_path / "vae", "AutoencoderTiny")
    store = built(tmp_path / "s", pf.LatentTeacher(tmp_path / "vae", dtype="float32", **SMALL), photos)
    assert set(store.stages["features"].fields) == {"latent", "crop", "original_size"}
    direct = vae.encode(signed(crop_of(photos, "wide.png"))).latents[0]
    assert_close(cell(store, "latent", case="wide.png"), direct, rtol=1e-4, atol=1e-4)


def test_buckets_keep_the_area_and_the_limits():
    crops = Crops(512)
    assert {(512, 512), (448, 576), (640, 384), (256, 1024)} <= set(crops.buckets)
    assert all(0.9 < h * w / 512**2 <= 1 and h % 64 == w % 64 == 0 and h <= 4 * w for h, w in crops.buckets)
    assert crops.bucket(3000, 4000) == (448, 576)


def test_other_weights_or_settings_change_the_contract(photos, tmp_path):
    save_autoencoder(tmp_path / "vae")
    teacher = pf.LatentTeacher(tmp_path / "vae", **SMALL)
    built(tmp_path / "s", teacher, photos)
    assert len(pickle.dumps(teacher)) < 10_000
    with pytest.raises(ContractError, match="buckets"):
        built(tmp_path / "s", pf.LatentTeacher(tmp_path / "vae", resolution=32, bucket_step=8), photos)
    save_autoencoder(tmp_path / "vae", seed=1)
    with pytest.raises(ContractError, match="weights_sha256"):
        built(tmp_path / "s", pf.LatentTeacher(tmp_path / "vae", **SMALL), photos)
    with pytest.raises(ContractError, match="SHA-256"):
        teacher.load("cpu")


def test_missing_weights_are_refused(tmp_path):
    save_autoencoder(tmp_path)
    weights = load_file(path := tmp_path / "diffusion_pytorch_model.safetensors")
    save_file({name: value.clone() for name, value in weights.items() if name != "quant_conv.bias"}, path)
    with pytest.raises(UsageError, match="lacks weights"):
        pf.LatentTeacher(tmp_path, **SMALL).load("cpu")


def test_bad_settings_are_named(tmp_path):
    save_autoencoder(tmp_path / "vae")
    model = save_image_model(tmp_path / "dino")
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    for make, message in [
        (lambda: pf.LatentTeacher(tmp_path / "vae"), "--resolution"),
        (lambda: pf.LatentTeacher(tmp_path / "vae", resolution=32, bucket_step=2), "multiples of 4"),
        (
            lambda: pf.LatentTeacher(tmp_path / "vae", resolution=32, bucket_step=24),
            "multiple of bucket_step",
        ),
        (lambda: pf.LatentTeacher(tmp_path / "vae", resolution=32, max_aspect=0.5), "at least 1"),
        (lambda: pf.LatentTeacher(tmp_path / "unet", resolution=32), "no autoencoder"),
        (lambda: pf.LatentTeacher(model, resolution=32), "no diffusers model"),
        (lambda: pf.ImageTeacher(model, flip=True), "flip needs a resolution"),
        (lambda: pf.ImageTeacher(model, resolution=36), "whole patches"),
        (lambda: pf.ImageTeacher(model, tokens=2, **SMALL), "max_aspect=1"),
    ]:
        with pytest.raises(UsageError, match=message):
            make()


def test_a_second_construction_imports_nothing_heavy(tmp_path):
    save_autoencoder(tmp_path)
    pf.LatentTeacher(tmp_path, resolution=32)
    code = "import sys, prefeat; prefeat.LatentTeacher(sys.argv[1], resolution=32); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
    assert {"torch", "diffusers", "transformers"}.isdisjoint(run.stdout.split())
