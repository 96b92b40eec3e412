"""CPU time of `decode_window` against decoding a whole clip to float32, and peak memory against length.

python benchmarks/video.py                # encodes 720p clips with a GOP of 250 and of 30
python benchmarks/video.py a.mp4 b.webm   # your own files
python benchmarks/video.py --memory       # a ten-second file against a two-hour one
python benchmarks/video.py --torchcodec   # from a file to a model's input, against torchcodec
python benchmarks/video.py --windows      # many windows of a long video
python benchmarks/video.py --cuts         # how many cut files pass for shorter videos
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from prefeat import InputError, VideoTeacher
from prefeat.processing.video import Clips, decode_window


def encode(path: Path, frames: int, gop: int, size: tuple[int, int] = (1280, 720)) -> Path:
    """A pan over a detailed texture with grain, as H.264 with B-frames at about 0.15 bits a pixel."""
    width, height = size
    rng = np.random.default_rng(0)
    shape = (height * 3 // 2, width)
    blocks = (rng.integers(0, 64, shape, np.uint8) for _ in range(3))
    texture = sum(
        block[np.arange(shape[0]) // scale][:, np.arange(width) // scale]
        for block, scale in zip(blocks, (4, 16, 64), strict=True)
    )
    options = {"preset": "veryfast", "x264-params": f"keyint={gop}:scenecut=0:b-adapt=0"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264",
            30,
            options=options,
            width=width,
            height=height,
            bit_rate=int(width * height * 30 * 0.15),
        )
        for i in range(frames):
            planes = np.roll(texture, 2 * i, 1) + rng.integers(16, 24, shape, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    return path


def full_decode(path: Path, n: int, *, to_float: bool) -> np.ndarray:
    """Convert every frame, then keep the central `n`. One thread, which costs the least CPU."""
    converter, frames = VideoReformatter(), []
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for frame in container.decode(video=0):
            rgb = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            frames.append(np.divide(rgb, 255, dtype=np.float32) if to_float else rgb)
    start = (len(frames) - n) // 2
    return np.stack(frames[start : start + n])


def cpu_seconds(call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def compare(path: Path, n: int, repeats: int) -> None:
    window = partial(decode_window, path, n, stream=0, rotate=False)
    as_float, as_bytes = (partial(full_decode, path, n, to_float=to_float) for to_float in (True, False))
    if not np.array_equal(window().frames, as_bytes()):
        raise SystemExit(f"{path}: the window differs from the full decode")
    rounds = [[cpu_seconds(call) for call in (window, as_float, as_bytes)] for _ in range(repeats)]
    ours, floats, uint8 = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{path.name}: window {ours:.3f} s, full to float32 {floats:.3f} s ({floats / ours:.1f}x), "
        f"full to uint8 {uint8:.3f} s ({uint8 / ours:.1f}x)"
    )


def repeat_clip(source: Path, path: Path, times: int) -> Path:
    with av.open(str(source)) as clip, av.open(str(path), "w") as container:
        video = clip.streams.video[0]
        stream = container.add_stream_from_template(video)
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in clip.demux(video) if p.size]
        for shift in range(0, times * video.duration, video.duration):
            for data, pts, dts, key in packets:
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, video.time_base, key
                packet.pts, packet.dts = pts + shift, dts + shift
                container.mux(packet)
    return path


def report_memory(path: Path, n: int) -> None:
    start = time.process_time()
    count = decode_window(path, n).count
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{path.name}: {count} frames, peak {peak_mb:.0f} MB, {time.process_time() - start:.2f} s of CPU")


def memory(folder: Path, n: int) -> None:
    # Fresh processes from a server, since a child of this one would inherit its peak.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        short = encode(folder / "10s.mp4", 300, 250, (320, 180))
        for path in (short, repeat_clip(short, folder / "2h.mp4", 720)):
            pool.apply(report_memory, (path, n))


def cuts(folder: Path) -> None:
    """Of 100 random cuts in each container, those that give a window and no error."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from clips import CONTAINERS, write_clip

    def unnoticed(path: Path, data: bytes, ends: np.ndarray) -> int:
        count = 0
        for end in ends:
            path.write_bytes(data[:end])
            with suppress(InputError):
                count += decode_window(path, 2).count != 60
        return count

    rng = np.random.default_rng(0)
    others = {"a.dv": {"codec": "dvvideo", "size": (720, 576)}, "a.nut": {}, "a.h264": {}}
    for name, options in (CONTAINERS | others).items():
        data = write_clip(folder / name, 60, **{"size": (160, 96)} | options).read_bytes()
        ends = rng.integers(len(data) // 4, len(data) * 95 // 100, 100)
        with patch("prefeat.processing.video.file.declared_size", return_value=0):
            alone = unnoticed(folder / name, data, ends)
        print(f"{name:16} FFmpeg alone {alone:3}, with the framing {unnoticed(folder / name, data, ends):3}")


def windows(folder: Path) -> None:
    """Twenty windows of 16 frames, spread over a video of 12 minutes and one of two hours."""
    short = encode(folder / "10s.mp4", 300, 60, (320, 180))
    for times in (72, 720):
        path, starts = repeat_clip(short, folder / f"{times}0s.mp4", times), np.linspace(0, times * 9.9, 20)
        time.sleep(2)  # A file's hash is remembered only once the file has settled.
        clips = Clips(16, fps=8)
        shared = [cpu_seconds(partial(clips.read, {"media": path, "start": start})) for start in starts]
        alone = cpu_seconds(partial(decode_window, path, 16, start=starts[10], fps=8))
        print(
            f"{path.name}: first window {shared[0]:.2f} s, each other {statistics.mean(shared[1:]):.3f} s, "
            f"one with no kept index {alone:.2f} s"
        )


def against_torchcodec(paths: list[Path], repeats: int) -> None:
    """CPU seconds on one thread. torchcodec gets the faster of its seek modes."""
    import torch
    from PIL import Image
    from torchcodec.decoders import VideoDecoder

    def theirs(path: Path, indices: list[int], settings: dict, resizer: str, seek_mode: str) -> torch.Tensor:
        frames = VideoDecoder(path, seek_mode=seek_mode).get_frames_at(indices).data
        size = [int(side * settings["resize"] / min(frames.shape[2:])) for side in frames.shape[2:]]
        if resizer == "torch":
            small = torch.nn.functional.interpolate(frames, size, mode=settings["resample"], antialias=True)
        else:
            resample, pictures = (
                Image.Resampling[settings["resample"].upper()],
                frames.permute(0, 2, 3, 1).numpy(),
            )
            small = np.stack([Image.fromarray(picture).resize(size[::-1], resample) for picture in pictures])
            small = torch.from_numpy(small).permute(0, 3, 1, 2)
        (height, width), (top, left) = settings["crop"], np.subtract(size, settings["crop"]) // 2
        mean, std = (
            torch.tensor(settings[name])[:, None, None] / settings["scale"] for name in ("mean", "std")
        )
        return small[..., top : top + height, left : left + width].contiguous().float().sub_(mean).div_(std)

    torch.set_num_threads(1)
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from tiny_models import save_video_model

    with tempfile.TemporaryDirectory() as name:
        vjepa2 = save_video_model(Path(name), crop_size=256, patch_size=16)
        (vjepa2 / "video_preprocessor_config.json").write_text(
            '{"video_processor_type": "VJEPA2VideoProcessor"}'
        )
        teachers = {
            "V-JEPA2, 64 central": VideoTeacher(vjepa2, frames=64),
            "V-JEPA2, 16 spread": VideoTeacher(vjepa2, frames=16, spread=True),
            "DINOv2, 8 central": VideoTeacher("facebook/dinov2-small", frames=8),
        }
    ratios = {"alike": [], "otherwise": []}
    for path, (label, teacher) in itertools.product(paths, teachers.items()):
        settings, ours = teacher.stage.contract["preprocessing"], partial(teacher.prepare, {"media": path})
        # torch's resize is faster than Pillow's, but gives other pixels than such a model's processor does.
        for resizer in dict.fromkeys([settings["resizer"], "torch"]):
            peer = partial(theirs, path, teacher.decode(path).indices, settings, resizer)
            calls = [ours, partial(peer, "exact"), partial(peer, "approximate")]
            if (ours() - peer("exact")).abs().mean() > 0.02:
                raise SystemExit(f"{path}: the two differ for {label}")
            own, *peers = np.min([[cpu_seconds(call) for call in calls] for _ in range(repeats)], axis=0)
            ratios["alike" if resizer == settings["resizer"] else "otherwise"].append(min(peers) / own)
            print(
                f"{path.name:12} {label:20} ours {own:.3f} s, torchcodec + {resizer:6} {min(peers):.3f} s, "
                f"{min(peers) / own:.2f}x",
                flush=True,
            )
    for kind, found in ratios.items():
        print(f"resizing {kind}: median {statistics.median(found):.2f}x, least {min(found):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--window", type=int, default=64, help="frames in the window")
    parser.add_argument(
        "--frames", type=int, default=300, help="frames a clip; the baseline holds 11 MB each"
    )
    parser.add_argument("--repeats", type=int, default=3)
    for mode in ("memory", "torchcodec", "windows", "cuts"):
        parser.add_argument(f"--{mode}", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.cuts:
            cuts(folder)
        elif args.memory:
            memory(folder, args.window)
        elif args.windows:
            windows(folder)
        elif args.torchcodec:
            sizes = [(640, 360), (1280, 720), (1920, 1080)]
            paths = args.files or [encode(folder / f"{size[1]}p.mp4", 150, 60, size) for size in sizes]
            against_torchcodec(paths, args.repeats)
        else:
            for path in args.files or (
                encode(folder / f"gop{gop}.mp4", args.frames, gop) for gop in (250, 30)
            ):
                compare(path, args.window, args.repeats)


if __name__ == "__main__":
    main()
