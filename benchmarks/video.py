"""CPU time of `decode_window` against decoding a whole clip to float32, and peak memory against length.

python benchmarks/video.py                # encodes 720p clips with a GOP of 250 and of 30
python benchmarks/video.py a.mp4 b.webm   # your own files
python benchmarks/video.py --memory       # a ten-second file against a two-hour one
python benchmarks/video.py --cuts         # how many cut files pass for shorter videos
"""

import argparse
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

from prefeat import InputError
from prefeat.processing.video import decode_window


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--window", type=int, default=64, help="frames in the window")
    parser.add_argument(
        "--frames", type=int, default=300, help="frames a clip; the baseline holds 11 MB each"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--cuts", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.cuts:
            cuts(Path(name))
            return
        if args.memory:
            memory(Path(name), args.window)
            return
        clips = (encode(Path(name, f"gop{gop}.mp4"), args.frames, gop) for gop in (250, 30))
        for path in args.files or clips:
            compare(path, args.window, args.repeats)


if __name__ == "__main__":
    main()
