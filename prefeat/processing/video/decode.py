"""Decode a window from the packets that it needs, or from all of them on any doubt."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeAlias

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

from prefeat.common.errors import InputError
from prefeat.processing.video.file import COPY_AGAIN, Packet, Reading, Video, truncated
from prefeat.processing.video.frames import Canvas
from prefeat.processing.video.index import MAX_REORDER, Index, Run, scan
from prefeat.processing.video.result import Window

Choose: TypeAlias = Callable[[int], list[int]]

# A frame's neighbours are decoded too, since a false timestamp shows only as frames out of order.
_MARGIN_PACKETS = 3
# Formats in which a cut shows only as damage to the last frames.
_UNFRAMED = ("h264", "hevc", "m4v", "mpegvideo", "nut")


class _Doubt(Exception):
    """The decoder did not do what the index foretold."""


def read_window(video: Video, choose: Choose, *, rotate: bool, strict: bool) -> Window:
    """The window that `choose` picks from the number of frames."""
    with video.read() as reading:
        count, index = scan(reading)
    guess: list[int] = []
    with suppress(InputError):  # Only a full decode may call a clip too short.
        guess = choose(count)
    if guess and index is not None and not strict:
        with suppress(_Doubt, av.FFmpegError), video.read() as reading:
            return _decode_part(reading, index, Canvas(guess, rotate=rotate))
    # The packets nearly always give the right count, and then one pass is enough.
    canvas = Canvas(guess, rotate=rotate)
    count, damaged = _decode_all(video, canvas)
    indices = choose(count)
    _check_damage(damaged, range(count) if strict else indices)
    if indices != guess:
        canvas = Canvas(indices, rotate=rotate)
        _decode_all(video, canvas, stop_when_full=True)
    return Window(canvas.finish(), indices, count)


def _decode_part(reading: Reading, index: Index, canvas: Canvas) -> Window:
    decoder, packets, position = reading.stream.codec_context, reading.packets(), 0
    shown = index.times[index.frames]
    reordered = index.reordered
    margin = _MARGIN_PACKETS if reordered or decoder.has_b_frames else 0
    # H.264 marks the frames that no other needs. HEVC's marks hold only within a temporal layer.
    skip = decoder.name == "h264" and reordered
    needed = index.near(canvas.indices, margin) if skip else None
    for run in index.runs(canvas.indices, margin):
        # Reading on, never seeking: demuxers land on other packets than they were asked for.
        part = islice(packets, run.first - position, run.last + 1 - position)
        position = run.last + 1
        for frame in _checked(_decode(decoder, part, needed), index, run, needed):
            canvas.offer(int(shown.searchsorted(frame.pts or 0)), frame)
        decoder.flush_buffers()
    if not canvas.full:
        raise _Doubt
    return Window(canvas.finish(), canvas.indices, len(shown))


def _decode(
    decoder: VideoCodecContext, packets: Iterable[Packet], needed: set[int] | None = None
) -> Iterator[av.VideoFrame]:
    """Decode and drain. Given the `needed` timestamps, skip other frames unless they are references."""
    for packet in packets:
        if needed is not None:
            decoder.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _checked(
    frames: Iterator[av.VideoFrame], index: Index, run: Run, needed: set[int] | None
) -> Iterator[av.VideoFrame]:
    """Pass on a run's frames for as long as they are whole and come in the order that the index gives."""
    start = index.times[run.first]
    times = index.times[index.frames[(index.frames >= run.first) & (index.frames <= run.last)]]
    expected = (time for time in times[times >= start].tolist() if needed is None or time in needed)
    previous = start - 1
    for frame in frames:
        time = frame.pts
        if time is not None and time < start and previous < start and run.first:
            continue  # It leads an open GOP, and its references were never decoded.
        if time is None or time <= previous or frame.is_corrupt or frame.interlaced_frame:
            raise _Doubt
        if (needed is None or time in needed) and time != next(expected, None):
            raise _Doubt
        if time == start and frame.pict_type != PictureType.I:
            raise _Doubt
        previous = time
        yield frame
    if next(expected, None) is not None:
        raise _Doubt


def _decode_all(video: Video, canvas: Canvas, *, stop_when_full: bool = False) -> tuple[int, list[range]]:
    """Count the frames, and list those that the decoder patched up or that may build on such a frame."""
    count, anchor, harmed = 0, 0, False
    damaged: list[range] = []
    with video.read() as reading:
        for count, frame in enumerate(_decode(reading.stream.codec_context, reading.packets()), 1):
            # Damage reaches back over the B-frames just shown, and on to the next key.
            if frame.is_corrupt and not harmed:
                damaged.append(range(anchor, count))
            harmed = frame.is_corrupt or (harmed and not frame.key_frame)
            if harmed:
                damaged[-1] = range(damaged[-1].start, count)
            if frame.pict_type != PictureType.B:
                anchor = count
            canvas.offer(count - 1, frame)
            if stop_when_full and canvas.full:
                break
        ends_badly = damaged and not stop_when_full and damaged[-1].stop > count - MAX_REORDER
        if ends_badly and reading.format in _UNFRAMED:
            raise truncated("its last frames are incomplete")
    return count, damaged


def _check_damage(damaged: list[range], indices: list[int] | range) -> None:
    for span in damaged:
        if any(index in span for index in indices):
            raise InputError(
                f"is damaged or truncated: frames {span[0]} to {span[-1]} do not decode cleanly. {COPY_AGAIN}"
            )
