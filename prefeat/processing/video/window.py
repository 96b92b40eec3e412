"""Windows of video frames. Importing this module does not load PyAV; decoding does."""

import os
from functools import partial
from importlib.util import find_spec
from typing import Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.processing.video.result import Window

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".f4v", ".m4v", ".mov", ".mp4", ".mkv", ".webm", ".m2ts", ".mts", ".ts"}
    | {".m2v", ".mpeg", ".mpg", ".vob", ".264", ".265", ".h264", ".h265", ".hevc", ".ivf", ".y4m"}
    | {".asf", ".avi", ".dv", ".flv", ".gif", ".mxf", ".nut", ".ogv", ".wmv"}
)


def decode_window(
    path: str | os.PathLike[str],
    n: int,
    *,
    stride: int = 1,
    spread: bool = False,
    stream: int | None = None,
    rotate: bool = True,
    strict: bool = False,
) -> Window:
    """Decode the `n` central frames of a local file, with the same bits as a full decode gives.

    Args:
        path: The file.
        n: How many frames.
        stride: The distance between them.
        spread: Space them evenly over the whole clip instead.
        stream: Which video stream, counted from 0 without cover art.
        rotate: Turn and mirror frames as a player would.
        strict: Decode every frame, so that damage outside the window is an error too.

    Example:
        decode_window("clip.mp4", 16, stride=2).frames  # uint8 [16, H, W, 3]
    """
    window_rule(n, stride=stride, spread=spread, stream=stream, rotate=rotate)
    _require_pyav()
    from prefeat.processing.video.decode import read_window
    from prefeat.processing.video.file import open_video

    with open_video(path, stream) as video:
        choose = partial(window_indices, n=n, stride=stride, spread=spread)
        return read_window(video, choose, rotate=rotate, strict=strict)


def window_indices(count: int, n: int, *, stride: int = 1, spread: bool = False) -> list[int]:
    """The ascending positions of a window's `n` frames in a clip of `count`. Too short is an `InputError`.

    Args:
        count: The clip's frames. The other arguments are those of `decode_window`.

    Example:
        window_indices(100, 4)  # [48, 49, 50, 51]
    """
    window_rule(n, stride=stride, spread=spread)
    count, n, stride = int(count), int(n), int(stride)
    span = (n - 1) * stride + 1
    if count < span:
        need = f"at least {span} frames" + (f" for {n} at stride {stride}" if stride > 1 else "")
        raise InputError(f"expected {need}, found {count}. Ask for a shorter window, or leave this clip out.")
    if spread and n > 1:
        # Rounds half up in integers, so that no float decides a frame.
        return [(2 * i * (count - 1) + n - 1) // (2 * (n - 1)) for i in range(n)]
    start = (count - span) // 2
    return list(range(start, start + span, stride))


def window_rule(
    n: int, *, stride: int = 1, spread: bool = False, stream: int | None = None, rotate: bool = True
) -> dict[str, Any]:
    """Check the options, and describe as JSON all that decides a window's pixels but `decoder_versions`.

    Args:
        n: This and the others are those of `decode_window`.

    Example:
        contract = {"window": window_rule(64, stride=2), "decoder": decoder_versions()}
    """
    check_count(n, "n")
    check_count(stride, "stride")
    if stream is not None:
        check_count(stream, "stream", 0)
    if spread and stride != 1:
        raise UsageError(f"spread=True sets the spacing itself, but stride is {stride}. Give one of the two.")
    return {
        "frames": int(n),
        "window": "spread" if spread else "central",
        "stride": int(stride),
        "stream": None if stream is None else int(stream),
        "rotation": "display" if rotate else "none",
        "colour": "rgb24 by the tagged matrix and range",
    }


def decoder_versions() -> dict[str, str]:
    """The versions of PyAV and FFmpeg, between which pixels may differ. This loads PyAV.

    Example:
        decoder_versions()["pyav"]  # "18.1.0"
    """
    _require_pyav()
    import av

    return {"pyav": av.__version__, "ffmpeg": av.ffmpeg_version_info}


def _require_pyav() -> None:
    if find_spec("av") is None:
        raise UsageError("decoding video needs PyAV: install prefeat's [video] extra")
