"""The calls for one window. Importing this module does not load PyAV; decoding does."""

from importlib.util import find_spec
from typing import Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import UsageError
from prefeat.common.packed import AnyFile
from prefeat.processing.video.rule import Rule, Timeline, Window

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".f4v", ".m4v", ".mov", ".mp4", ".mkv", ".webm", ".m2ts", ".mts", ".ts"}
    | {".m2v", ".mpeg", ".mpg", ".vob", ".264", ".265", ".h264", ".h265", ".hevc", ".ivf", ".y4m"}
    | {".asf", ".avi", ".dv", ".flv", ".gif", ".mxf", ".nut", ".ogv", ".wmv"}
)


def decode_window(
    path: AnyFile,
    n: int,
    *,
    start: float | None = None,
    fps: float | None = None,
    stride: int = 1,
    spread: bool = False,
    stream: int | None = None,
    rotate: bool = True,
    strict: bool = False,
) -> Window:
    """Decode `n` frames of a video, with the same bits as a full decode gives.

    Args:
        path: A local file, or a row's `media`.
        n: How many frames.
        start: Begin with the frame that is on screen after this many seconds, and not around the centre.
        fps: Take the frames that are on screen at this rate.
        stride: Or take them this many frames apart.
        spread: Or space them evenly over the whole clip.
        stream: Which video stream, counted from 0 without cover art.
        rotate: Turn and mirror frames as a player would.
        strict: Decode every frame, so that damage outside the window is an error too.

    Example:
        decode_window("clip.mp4", 16, start=2.5, fps=8).frames  # uint8 [16, H, W, 3]
    """
    window_rule(n, start=start, fps=fps, stride=stride, spread=spread, stream=stream)
    require_pyav()
    from prefeat.processing.video.decode import read_window
    from prefeat.processing.video.file import open_video

    with open_video(path, stream) as video:
        return read_window(video, Rule(n, stride, spread, fps, start), rotate=rotate, strict=strict)


def window_indices(count: int, n: int, *, stride: int = 1, spread: bool = False) -> list[int]:
    """The ascending positions of a window's `n` frames in a clip of `count`. Too short is an `InputError`.

    Args:
        count: The clip's frames. The other arguments are those of `decode_window`.

    Example:
        window_indices(100, 4)  # [48, 49, 50, 51]
    """
    return Rule(n, stride, spread)(Timeline(int(count)))


def window_rule(
    n: int,
    *,
    start: float | None = None,
    fps: float | None = None,
    stride: int = 1,
    spread: bool = False,
    stream: int | None = None,
    rotate: bool = True,
) -> dict[str, Any]:
    """Check the options, and describe as JSON all that decides a window's pixels but `decoder_versions`.

    Args:
        n: This and the others are those of `decode_window`.

    Example:
        contract = {"window": window_rule(64, stride=2), "decoder": decoder_versions()}
    """
    return Rule(n, stride, spread, fps, start).describe() | {
        "stream": None if stream is None else check_count(stream, "stream", 0),
        "rotation": "display" if rotate else "none",
        "colour": "rgb24 by the tagged matrix and range",
    }


def decoder_versions() -> dict[str, str]:
    """The versions of PyAV and FFmpeg, between which pixels may differ. This loads PyAV.

    Example:
        decoder_versions()["pyav"]  # "18.1.0"
    """
    require_pyav()
    import av

    return {"pyav": av.__version__, "ffmpeg": av.ffmpeg_version_info}


def has_pyav() -> bool:
    return find_spec("av") is not None


def require_pyav() -> None:
    if not has_pyav():
        raise UsageError("decoding video needs PyAV: install prefeat's [video] extra")
