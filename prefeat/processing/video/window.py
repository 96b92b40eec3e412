"""The calls for one window. Importing this module does not load PyAV; decoding does."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.common.fingerprints import is_file, remembered_flag
from prefeat.common.packed import AnyFile
from prefeat.processing.video.rule import Rule, Timeline, Window

VIDEO_SUFFIXES = frozenset(
    {".3g2", ".3gp", ".f4v", ".m4v", ".mov", ".mp4", ".mkv", ".webm", ".m2ts", ".mts", ".ts"}
    | {".m2v", ".mpeg", ".mpg", ".vob", ".264", ".265", ".h264", ".h265", ".hevc", ".ivf", ".y4m"}
    | {".asf", ".avi", ".dv", ".flv", ".gif", ".mxf", ".nut", ".ogv", ".wmv"}
)
CROPPED = "cropped"
_COLOUR = "rgb24 by the tagged matrix and range"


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
        "colour": _COLOUR,
    }


def decoder_versions() -> dict[str, str]:
    """The versions of PyAV and FFmpeg, between which pixels may differ. This loads PyAV.

    Example:
        decoder_versions()["pyav"]  # "18.1.0"
    """
    require_pyav()
    import av

    return {"pyav": av.__version__, "ffmpeg": av.ffmpeg_version_info}


def crop_edition(contract: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    """`CROPPED` for a row whose video has a crop, if the contract's `window_rule` does not mention crops.

    Such a stage may hold records from when crops were not applied. Telling them takes PyAV.
    """
    files = list(filter(is_file, row.values()))
    streams = {rule.get("stream") for rule in _rules_in(contract) if "crop" not in rule} if files else ()
    for stream, file in itertools.product(streams if streams and has_pyav() else (), files):
        if remembered_flag([CROPPED, file, stream], partial(_is_cropped, file, stream)):
            return CROPPED
    return ""


def _rules_in(entries: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if entries.get("colour") == _COLOUR:
        yield entries
    for inner in entries.values():
        if isinstance(inner, dict):
            yield from _rules_in(inner)


def _is_cropped(file: AnyFile, stream: int | None) -> bool:
    from prefeat.processing.video.decode import is_cropped
    from prefeat.processing.video.file import open_video

    try:
        with open_video(file, stream) as video:
            return is_cropped(video)
    except InputError as error:
        if is_lasting(error):
            return False
        raise


def is_lasting(error: InputError) -> bool:
    """Whether an error lies in the video's content, and not in the disk or the network."""
    return not isinstance(error.__cause__, OSError) or type(error.__cause__).__module__ == "av.error"


def has_pyav() -> bool:
    return find_spec("av") is not None


def require_pyav() -> None:
    if not has_pyav():
        raise UsageError("decoding video needs PyAV: install prefeat's [video] extra")
