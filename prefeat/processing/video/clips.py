"""The windows that a teacher takes from the videos of its rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefeat.common.arguments import check_count
from prefeat.common.errors import InputError, UsageError
from prefeat.common.fingerprints import fingerprint
from prefeat.common.packed import AnyFile, as_file
from prefeat.processing.video.rule import Prepare, Rule, Timeline, Window, is_seconds
from prefeat.processing.video.window import VIDEO_SUFFIXES, decoder_versions, require_pyav, window_rule

Row = Mapping[str, Any]

CENTRE = "centre"
_PASS_OVER = f"pass over the column with --start {CENTRE} (start={CENTRE!r} in Python)."
_BUILT_IN = "pyav"
_CLOCK = re.compile(r"(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d+(?:\.\d*)?)")


class Clips:
    """Decodes the window of each row. A video that several rows name is indexed once in a process.

    Threads may share it. Making it does not import PyAV.

    Args:
        frames: How many in a window.
        start: Where each window begins, in seconds. By default it is the row's `start`, and where there is
            none the window lies in the centre. "centre" passes over a row's `start`.
        clips: Take this many windows of each video, evenly from start to end. A row's `clip` says which.
        fps: This and the next five are those of `decode_window`.
        stride: Likewise.
        spread: Likewise.
        stream: Likewise.
        rotate: Likewise.
        strict: Likewise.
        decoder: `decoder(path, frames)` replaces PyAV, and returns a `Window`.
        decoder_name: Its name in the contract.

    Example:
        clips = Clips(16, fps=8)
        windows = [clips.read({"media": "talk.mp4", "start": start}) for start in (0, 12.5, "1:30")]
    """

    suffixes = tuple(sorted(VIDEO_SUFFIXES))

    def __init__(
        self,
        frames: int,
        *,
        start: float | str | None = None,
        clips: int | None = None,
        fps: float | None = None,
        stride: int = 1,
        spread: bool = False,
        stream: int | None = None,
        rotate: bool = True,
        strict: bool = False,
        decoder: Callable[[Any, int], Window] | None = None,
        decoder_name: str | None = None,
    ) -> None:
        seconds: Any = None if start in (None, CENTRE) else _seconds(start)
        timed = any(option is not None for option in (seconds, clips, fps))
        _check_decoder(
            decoder, decoder_name, built_in_options=timed or stream is not None or strict or not rotate
        )
        self._rule = Rule(frames, stride, spread, fps, seconds)
        self._clips = None if clips is None else check_count(clips, "clips")
        if clips and (spread or seconds is not None):
            raise UsageError("clips places the windows itself, so it takes neither start nor spread.")
        self._stream, self._rotate, self._strict, self._decoder = stream, rotate, strict, decoder
        self.frames = int(frames)
        self.optional_columns = ("start",) if start is None and not spread and not decoder else ()
        """This, `per` and `dimensions` are for the teacher and its stage."""
        self.dimensions = {"clip": range(clips)} if clips else {}
        self.per = ("case", *self.dimensions)
        # Stream, rotation, crop and colour are the business of a user's decoder.
        pixels = {} if decoder else window_rule(frames, stream=stream, rotate=rotate) | {"crop": "declared"}
        self.contract = pixels | self._rule.describe() | {"name": decoder_name or _BUILT_IN}
        """All that decides the pixels but `versions`."""
        if clips:
            self.contract["window"] = {"clips": self._clips}

    def versions(self) -> dict[str, str]:
        """This machine's PyAV and FFmpeg versions, or none for a user's decoder, whose name stands for it."""
        return decoder_versions() if self._decoder is None else {}

    def read(self, row: Row, prepare: Prepare | None = None) -> Window:
        """The row's window. Frames are [n, H, W, 3]: uint8, or from a user's decoder perhaps float32.

        Args:
            row: With `media`, and `start` or `clip` if there is one.
            prepare: Is given a few frames at a time, and its results take their place. The window is then
                never held at full size.
        """
        if self._decoder is not None:
            window = self._checked(self._decoder(as_file(row["media"]), self.frames), row["media"])
            return replace(window, frames=prepare(window.frames)) if prepare else window
        rule = self._rule_of(row)
        require_pyav()
        from prefeat.processing.video.decode import read_window
        from prefeat.processing.video.file import open_video
        from prefeat.processing.video.survey import KEPT

        with open_video(row["media"], self._stream) as video, ExitStack() as stack:
            survey = None
            if self._clips or rule.start != self._rule.start:  # Other rows may name this video.
                survey = stack.enter_context(KEPT.survey((fingerprint(as_file(row["media"])), self._stream)))
            return read_window(
                video, rule, rotate=self._rotate, strict=self._strict, survey=survey, prepare=prepare
            )

    def size(self, row: Row) -> tuple[int, int]:
        """The height and width of the frames that `read` gives, by the video's first."""
        if self._decoder is not None:
            height, width = self.read(row).frames.shape[1:3]
            return height, width
        require_pyav()
        from prefeat.processing.video.decode import frame_size
        from prefeat.processing.video.file import open_video

        with open_video(row["media"], self._stream) as video:
            return frame_size(video, rotate=self._rotate)

    def _rule_of(self, row: Row) -> Rule:
        start = row.get("start") if self.optional_columns else None
        if self._clips and start is not None:
            raise InputError(
                f"{row['media']}: its row has a start, but clips places the windows itself. Leave out clips, "
                f"or {_PASS_OVER}"
            )
        if self._clips:
            clip = check_count(row.get("clip"), "the row's clip", 0, self._clips - 1)
            return (
                replace(self._rule, place=Fraction(clip, self._clips - 1)) if self._clips > 1 else self._rule
            )
        if start is not None and not is_seconds(start := _seconds(start)):
            raise InputError(
                f"{row['media']}: expected a start in seconds from 0 on, or as H:MM:SS, found {start!r}. "
                f"Correct it, or {_PASS_OVER}"
            )
        return self._rule if start is None else replace(self._rule, start=start)

    def _checked(self, window: Window, media: AnyFile) -> Window:
        try:
            if not isinstance(getattr(window, "count", None), Integral):
                raise InputError(f"expected a Window with an integer count, found {type(window).__name__}.")
            count, indices = int(window.count), np.asarray(window.indices).tolist()
            if indices != (expected := self._rule(Timeline(count))):
                raise InputError(f"expected the frames {expected} of {count}, found {indices}.")
            return Window(checked_frames(window.frames, self.frames), expected, count)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{media}, decoded by {self.contract['name']!r}: {error}") from error


def checked_frames(frames: Any, n: int) -> NDArray[Any]:
    array = np.asarray(frames)
    if array.dtype not in (np.uint8, np.float32):
        raise InputError(f"expected frames of uint8 or float32, found {array.dtype}.")
    if array.ndim != 4 or array.shape[::3] != (n, 3) or not array.size:
        raise InputError(f"expected frames of shape [{n}, H, W, 3], found {list(array.shape)}.")
    if array.dtype == np.float32 and not (array.min() >= 0 and array.max() <= 1):  # NaN fails both.
        raise InputError(f"expected float32 frames in [0, 1], found {array.min()} to {array.max()}.")
    return array


def _seconds(value: Any) -> Any:
    """The number that a text spells. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    if clock := _CLOCK.fullmatch(value.strip()):
        return 3600 * int(clock["hours"] or 0) + 60 * int(clock["minutes"]) + float(clock["seconds"])
    with suppress(ValueError):
        return float(value)
    return value


def _check_decoder(decoder: object, name: str | None, *, built_in_options: bool) -> None:
    if decoder is None and name is None:
        return
    if not (callable(decoder) and isinstance(name, str)) or name in ("", _BUILT_IN):
        raise UsageError(
            f"A decoder of your own needs a function as decoder, and a decoder_name other than {_BUILT_IN!r} "
            f"for the contract; found {decoder!r} and {name!r}."
        )
    if built_in_options:
        raise UsageError(
            "start, clips, fps, stream, rotate and strict are for the built-in decoder. Leave them out."
        )
