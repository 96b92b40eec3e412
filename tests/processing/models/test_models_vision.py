"""The image and video teachers, against direct calls of the models and their own processors."""

import json

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
import transformers
from clips import write_clip
from PIL import Image
from tiny_models import run_teacher, save_image_model, save_model, save_processor, save_video_model
from torch.nn.functional import interpolate
from torch.testing import assert_close
from transformers import AutoModel

import prefeat as pf
from prefeat.common.errors import ContractError, InputError, UsageError
from prefeat.processing.models import ImageTeacher, VideoTeacher
from prefeat.processing.models.choice import teacher_class
from prefeat.processing.models.loading.checkpoint import Checkpoint
from prefeat.processing.models.preparing.preprocessing import Preprocessing
from prefeat.processing.video import Window
from prefeat.processing.video.window import decode_window, decoder_versions

DINO = "facebook/dinov2-small"
SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
PATCHES = SIZES | {"image_size": 32, "patch_size": 8}


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def video_model(tmp_path_factory):
    return save_video_model(tmp_path_factory.mktemp("video"))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def processed(model, pictures, family="Bit"):
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(model)
    pixels = processor([Image.fromarray(picture) for picture in pictures], return_tensors="pt").pixel_values
    return pixels.flatten(0, -4)


@torch.no_grad()
def hidden_states(model, pixels, **options):
    """Entry b is the output of block b, for all but the last."""
    return AutoModel.from_pretrained(model)(pixels, output_hidden_states=True, **options).hidden_states[1:]


def preprocessing_of(folder, settings):
    (folder / "config.json").write_text('{"model_type": "vit"}')
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return Preprocessing(Checkpoint(folder), video=False)


def test_dinov2_matches_a_direct_call_on_images_and_videos(tmp_path):
    picture, clip = noise(300, 421), write_clip(tmp_path / "a.mp4", frames=9)
    Image.fromarray(picture).save(tmp_path / "a.png")
    direct = hidden_states(DINO, processed(DINO, [picture, *decode_window(clip, 2).frames]))
    images = run_teacher(ImageTeacher(DINO, blocks=[3, 7]), tmp_path / "images", {"a": tmp_path / "a.png"})
    videos = run_teacher(VideoTeacher(DINO, blocks=[3, 7], frames=2), tmp_path / "videos", {"a": clip})
    for block in (3, 7):
        image, video = (store["hidden"].at(case="a", block=block).torch() for store in (images, videos))
        assert image.dtype == video.dtype == torch.bfloat16
        assert_close(torch.cat([image[None], video]).float(), direct[block], rtol=2**-8, atol=1e-4)


def test_the_last_block_is_stored_without_the_final_norm(image_model):
    teacher, model = ImageTeacher(image_model, blocks=[-1]), AutoModel.from_pretrained(image_model)
    teacher.load("cpu")
    pixels = processed(image_model, [noise(40, 50)])
    features, normed = teacher.features(pixels)[:, 0], model(pixels).last_hidden_state
    assert_close(model.layernorm(features), normed)
    assert not torch.allclose(features, normed, atol=0.01)


def test_frames_of_many_clips_keep_their_places(image_model, tmp_path):
    clips = {f"c{i}": write_clip(tmp_path / f"{i}.mp4", size=(64, 32 + 16 * i), seed=i) for i in range(3)}
    teacher = VideoTeacher(image_model, blocks=[0, 1], frames=13, stride=2, dtype="float32")
    store = run_teacher(teacher, tmp_path / "store", clips)
    for case, clip in clips.items():
        direct = hidden_states(image_model, processed(image_model, decode_window(clip, 13, stride=2).frames))
        assert_close(store["hidden"].at(case=case).torch(), torch.stack(direct[:2]), rtol=1e-4, atol=1e-4)


def test_a_whole_batch_goes_through_the_model_in_one_pass(image_model):
    teacher, passes = VideoTeacher(image_model, frames=20), []
    teacher.load("cpu")
    teacher._network.parts.tower.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    teacher.features(torch.zeros(3, 20, 3, 32, 32))
    assert passes == [60]


def test_vjepa2_runs_per_clip_and_keeps_evenly_spaced_tokens(video_model, tmp_path):
    clips = {f"c{i}": write_clip(tmp_path / f"{i}.mp4", seed=i) for i in range(2)}
    teacher = VideoTeacher.vjepa2(video_model, frames=4, blocks=[1], tokens=4)
    store = run_teacher(teacher, tmp_path / "store", clips)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    for case, clip in clips.items():
        frames = torch.from_numpy(decode_window(clip, 4).frames).permute(0, 3, 1, 2)
        crop = interpolate(frames, (36, 48), mode="bilinear", antialias=True)[..., 2:34, 8:40]
        direct = hidden_states(video_model, ((crop / 255 - mean) / std)[None], skip_predictor=True)[1][0]
        stored = store["hidden"].at(case=case, block=1).torch()
        assert_close(stored, direct[[0, 10, 21, 31]], rtol=1e-4, atol=1e-4)


def test_the_vjepa2_preset(tmp_path):
    model = save_video_model(tmp_path, num_hidden_layers=17, crop_size=256, patch_size=16)
    (model / "video_preprocessor_config.json").write_text('{"video_processor_type": "VJEPA2VideoProcessor"}')
    teacher = VideoTeacher.vjepa2(model)
    contract = teacher.stage.contract
    assert (teacher.frames, teacher.blocks, teacher.dtype) == (64, (15,), "float32")
    assert (contract["preprocessing"]["resize"], contract["tokens"]["evenly_spaced"]) == (292, 1024)


def test_a_video_model_sets_the_clip_length(video_model):
    assert VideoTeacher(video_model).frames == 4
    with pytest.raises(UsageError, match="groups of 2"):
        VideoTeacher(video_model, frames=5)


@pytest.mark.parametrize(
    ("model_type", "config", "make"),
    [
        ("vit", PATCHES, ImageTeacher),
        ("dinov2_with_registers", PATCHES, ImageTeacher),
        ("clip", {"vision_config": PATCHES, "text_config": SIZES}, ImageTeacher),
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16, 32], "depths": [1, 1, 1]}, ImageTeacher),
        ("videomae", PATCHES | {"num_frames": 4}, VideoTeacher),
    ],
)
def test_other_architectures_match_a_direct_call(tmp_path, model_type, config, make):
    folder = save_processor(save_model(tmp_path / "model", model_type, **config))
    path = write_clip(tmp_path / "a.mp4") if make is VideoTeacher else tmp_path / "a.png"
    Image.fromarray(noise(40, 50)).save(tmp_path / "a.png")
    teacher = make(folder, blocks=[1], dtype="float32")
    stored = run_teacher(teacher, tmp_path / "store", {"a": path})["hidden"].at(case="a", block=1).torch()
    model = AutoModel.from_pretrained(folder)
    tower = model.vision_model if model_type == "clip" else model
    direct = tower(teacher.prepare({"media": path})[None], output_hidden_states=True).hidden_states[2][0]
    assert_close(stored, direct.flatten(1).T if model_type == "resnet" else direct)


def test_a_model_that_shuffles_its_patches_is_refused(tmp_path):
    with pytest.raises(UsageError, match="random numbers"):
        ImageTeacher(save_processor(save_model(tmp_path, "vit_mae", **PATCHES)))


def test_blocks_of_different_shapes_are_refused(tmp_path):
    model = save_processor(save_model(tmp_path, "resnet", hidden_sizes=[8, 16], depths=[1, 1]))
    with pytest.raises(UsageError, match="a stage of its own"):
        ImageTeacher(model, blocks=[0, 1])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[
            (family, {})
            for family in ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "Siglip", "VideoMAE", "ViT")
        ],
        ("ViT", {"size": 33, "resample": 1, "do_normalize": False}),
        ("ViT", {"size": {"height": 20, "width": 31}, "do_rescale": False}),
        ("CLIP", {"size": 37, "crop_size": 32, "resample": 0}),
        ("ConvNext", {"size": 33, "crop_pct": 0.9}),
        ("ViT", {"size": 32, "do_center_crop": True, "crop_size": 40}),
        ("ViT", {"size": 32, "do_pad": True, "pad_size": 40}),
        *[(family, {}) for family in ("Blip", "DPT", "Levit", "MobileViT", "PoolFormer", "Segformer")],
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_preprocessing_matches_the_models_own_processor(tmp_path, family, settings):
    preprocessing = preprocessing_of(tmp_path, {"image_processor_type": f"{family}ImageProcessor"} | settings)
    for shape in [(301, 457), (61, 17)]:
        frames = noise(1, *shape)
        assert_close(preprocessing(frames), processed(tmp_path, frames, family), rtol=0, atol=1e-6)
        assert torch.equal(preprocessing(Image.fromarray(frames[0])), preprocessing(frames))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "tokens would vary"),
        ({"image_processor_type": "DetrImageProcessor", "size": {"height": 8, "width": 8}}, "pixel_mask"),
        ({"image_processor_type": "HomeMadeImageProcessor"}, "HomeMade"),
        ({"do_resize": False}, "tokens would vary"),
        ({"size": {"shortest_edge": 32}}, "tokens would vary"),
        ({"size": {"shortest_edge": 32, "longest_edge": 64}}, "tokens would vary"),
        ({"resample": 9}, "resampling"),
    ],
)
def test_settings_that_give_no_fixed_picture_are_refused(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        preprocessing_of(tmp_path, settings)


def test_the_contract_of_a_plain_processor_stays_as_stores_have_it(tmp_path):
    settings = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.875}
    assert preprocessing_of(tmp_path, settings).description == {
        "resize": 256,
        "resample": "bicubic",
        "resizer": "pillow",
        "crop": [224, 224],
        "scale": 1 / 255,
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
    }


def test_the_contract_covers_a_processors_own_settings(tmp_path):
    settings = {"image_processor_type": "MobileViTImageProcessor"}
    first, second = (
        preprocessing_of(tmp_path, settings | {"do_flip_channel_order": flip}) for flip in (True, False)
    )
    assert first.description != second.description


def test_an_unusable_image_is_named(image_model, tmp_path):
    Image.fromarray(noise(64, 64)).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1500])
    (tmp_path / "text.png").write_text("no picture")
    Image.new("F", (4, 4)).save(tmp_path / "float.tiff")
    Image.new("L", (5000, 1)).save(tmp_path / "sliver.png")
    teacher = ImageTeacher(image_model)
    for name in ("cut.jpg", "text.png", "float.tiff", "sliver.png", "absent.png"):
        with pytest.raises(InputError, match=name):
            teacher.prepare({"media": tmp_path / name})


def test_stored_decoder_versions_are_checked_only_when_decoding(video_model, tmp_path):
    teacher = VideoTeacher(video_model)
    assert teacher.stage.contract["decoder"]["versions"] == decoder_versions()
    teacher.stage = teacher.stage_for({"pyav": "1.0", "ffmpeg": "1.0"})
    assert teacher.preprocess(noise(4, 40, 50)).shape == (4, 3, 32, 32)
    with pytest.raises(ContractError, match="same versions"):
        teacher.decode(write_clip(tmp_path / "a.mp4"))


@pytest.mark.parametrize("model", ["image_model", "video_model"])
def test_an_own_decoder_may_give_uint8_or_float32(model, request):
    def teacher(frames):
        window = Window(frames, [3, 4, 5, 6], 10)
        return VideoTeacher(
            request.getfixturevalue(model), frames=4, decoder=lambda *_: window, decoder_name="own"
        )

    frames = noise(4, 48, 64) // 2 + 64
    whole, real = teacher(frames), teacher(torch.from_numpy(frames) / 255)
    assert whole.stage.contract["decoder"]["name"] == "own"
    # Resizing uint8 rounds after each of its two passes.
    assert_close(real.prepare({"media": "a"}), whole.prepare({"media": "a"}), rtol=0, atol=1.5 / 255 / 0.224)


@pytest.mark.parametrize(
    ("window", "message"),
    [
        (Window(noise(4, 8, 8), [0, 1, 2, 3], 10), r"expected the frames \[3, 4, 5, 6\]"),
        (Window(noise(4, 8, 8), [0, 1, 2, 2], 3), "at least 4 frames"),
        (Window(noise(4, 8, 8) / 255, [0, 1, 2, 3], 4), "float64"),
        (Window(noise(3, 8, 8), [0, 1, 2, 3], 4), "shape"),
        (Window(noise(4, 8, 8).transpose(0, 3, 1, 2), [0, 1, 2, 3], 4), "shape"),
        (Window(noise(4, 8, 8).astype("float32"), [0, 1, 2, 3], 4), r"in \[0, 1\]"),
        (Window(np.full((4, 8, 8, 3), np.nan, "float32"), [0, 1, 2, 3], 4), r"in \[0, 1\]"),
        (noise(4, 8, 8), "expected a Window"),
    ],
)
def test_an_own_decoders_result_is_checked(video_model, window, message):
    teacher = VideoTeacher(video_model, decoder=lambda path, frames: window, decoder_name="own")
    with pytest.raises(InputError, match=rf"a\.mp4, decoded by 'own'.*{message}"):
        teacher.decode("a.mp4")


def test_an_own_decoder_needs_its_own_name(video_model):
    for name in (None, "pyav"):
        with pytest.raises(UsageError, match="decoder_name"):
            VideoTeacher(video_model, decoder=decode_window, decoder_name=name)


def test_a_model_of_two_halves_takes_what_the_inputs_have(tmp_path):
    model = save_processor(save_model(tmp_path, "clip", vision_config=PATCHES, text_config=SIZES))
    assert teacher_class(model, [{"id": "a", "caption": "a cat"}]) is pf.TextTeacher
    assert teacher_class(model, [{"id": "a", "caption": "a cat", "image": "a.jfif"}]) is ImageTeacher


def test_a_folders_pictures_are_all_built_or_named(image_model, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    picture = Image.fromarray(noise(40, 50))
    for name, format in [("a.jfif", "JPEG"), ("b.ppm", "PPM")]:
        picture.save(folder / name, format)
    pillow_heif.from_pillow(picture).save(folder / "c.HEIC")
    (folder / "d.jxl").write_bytes(b"\xff\x0a" + bytes(50))
    report = pf.build(tmp_path / "store", ImageTeacher(image_model), folder, workers=0)
    assert [key["case"] for key in pf.open(tmp_path / "store").done()] == ["a.jfif", "b.ppm", "c.HEIC"]
    assert "d.jxl cannot be read" in str(report.failures)


def test_only_the_records_of_pictures_that_were_misread_are_stale(image_model, tmp_path):
    class Earlier(ImageTeacher):
        def edition(self, row):
            return ""

    (folder := tmp_path / "scans").mkdir()
    for kind in ("minisblack", "miniswhite"):
        tifffile.imwrite(folder / f"{kind}.tif", np.zeros((8, 8), np.uint16), photometric=kind)
    pf.build(tmp_path / "store", Earlier(image_model), folder, workers=0)
    with pytest.raises(pf.StaleError, match="miniswhite") as caught:
        pf.build(tmp_path / "store", ImageTeacher(image_model), folder, workers=0)
    assert "minisblack" not in str(caught.value)
    assert pf.build(tmp_path / "store", ImageTeacher(image_model), folder, workers=0, refresh=True).built == 1
