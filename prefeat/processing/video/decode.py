"""Decode a window from the packets that it needs, or from all of them on any doubt."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import dropwhile, islice
from typing import TypeAlias

import av
import numpy as np
from av.codec.context import Flags
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

from prefeat.common.errors import InputError
from prefeat.processing.video.crop import Crop
from prefeat.processing.video.file import COPY_AGAIN, Packet, Reading, Video, truncated
from prefeat.processing.video.frames import Canvas
from prefeat.processing.video.index import MAX_REORDER, Index, Run, scan, timeline
from prefeat.processing.video.rule import Prepare, Timeline, Window
from prefeat.processing.video.survey import Survey

Choose: TypeAlias = Callable[[Timeline], list[int]]

# A frame's neighbours are decoded too, since a false timestamp shows only as frames out of order.
_MARGIN_PACKETS = 3
# Reading this many packets takes about as long as a seek.
_SEEK_PACKETS = 256
# Formats that give the same packets, with the same side data, when they are read again.
_REWINDING = ("mov", "matroska")
# Formats in which a cut may show only as damage to the last frames.
_UNFRAMED = ("h264", "hevc", "m4v", "mpegvideo", "nut", "mpegts")


class _Doubt(Exception):
    """The decoder did not do what the index foretold."""


def read_window(
    video: Video,
    choose: Choose,
    *,
    rotate: bool,
    strict: bool,
    survey: Survey | None = None,
    prepare: Prepare | None = None,
) -> Window:
    """The window that `choose` picks. `survey` carries what was found for other windows of this stream."""
    survey, new_canvas = survey or Survey(), partial(Canvas, rotate=rotate, prepare=prepare)
    with video.read() as reading:
        with survey.lock:
            if survey.timeline is None:
                survey.timeline, survey.index = _scan(reading)
            frames, index, is_clean = survey.timeline, survey.index, survey.damaged == []
        guess: list[int] = []
        with suppress(InputError):  # Only a full decode may call a clip too short.
            guess = choose(frames)
        if guess and index is not None and (is_clean or not strict):
            for seek in (True, False):
                # Opening decodes a frame, so the first attempt goes on with this reading if it can.
                again = seek and (not reading.has_begun or reading.format in _REWINDING)
                with (
                    suppress(_Doubt, av.FFmpegError),
                    nullcontext(reading) if again else video.read() as part,
                ):
                    canvas = new_canvas(guess, part.crop)
                    for position, frame in _decode_part(part, index, guess, seek=seek):
                        canvas.offer(position, frame)
                    if canvas.full:
                        return Window(canvas.finish(), guess, frames.count, frames.seconds(guess))
    return _read_in_full(video, choose, guess, frames, survey, new_canvas, strict=strict)


def frame_size(video: Video, *, rotate: bool) -> tuple[int, int]:
    """The height and width of the first frame, as a window would have it."""
    with video.read() as reading:
        canvas = Canvas([0], reading.crop, rotate=rotate)
        canvas.offer(0, _first_frame(reading))
    height, width = canvas.finish().shape[1:3]
    return height, width


def is_cropped(video: Video) -> bool:
    """Whether a window's frames are smaller than those of a plain decode."""
    with video.read() as reading:
        reading.stream.codec_context.flags &= ~Flags.unaligned
        plain = _first_frame(reading)
    return frame_size(video, rotate=False) != (plain.height, plain.width)


def _first_frame(reading: Reading) -> av.VideoFrame:
    for frame in _decode(reading.stream.codec_context, reading.packets()):
        return frame
    raise InputError(f"expected a video, found no frame. {COPY_AGAIN}")


def _scan(reading: Reading) -> tuple[Timeline, Index | None]:
    frames, index = scan(reading)
    if index is not None and reading.format in _UNFRAMED:
        try:
            with reading.video.read() as tail:
                for _ in _decode_part(tail, index, [int(index.frames.argmax())], seek=True):
                    pass
        except (_Doubt, av.FFmpegError):
            return frames, None
    return frames, index


def _read_in_full(
    video: Video,
    choose: Choose,
    guess: list[int],
    guessed: Timeline,
    survey: Survey,
    new_canvas: Callable[[list[int], Crop], Canvas],
    *,
    strict: bool,
) -> Window:
    canvas = None
    with survey.lock:
        if survey.timeline is None or survey.damaged is None:
            # The packets nearly always give the right count, and then one pass is enough.
            with video.read() as reading:
                canvas = new_canvas(guess, reading.crop)
                survey.timeline, survey.damaged = _decode_all(reading, canvas)
            if not survey.timeline.agrees(guessed):
                survey.index = None
        frames, damaged = survey.timeline, survey.damaged
    indices = choose(frames)
    _check_damage(damaged, range(frames.count) if strict else indices)
    if canvas is None or indices != guess:
        with video.read() as reading:
            canvas = new_canvas(indices, reading.crop)
            decoded = _decode(reading.stream.codec_context, reading.packets())
            for position, frame in enumerate(islice(decoded, indices[-1] + 1)):
                canvas.offer(position, frame)
    return Window(canvas.finish(), indices, frames.count, frames.seconds(indices))


def _decode_part(
    reading: Reading, index: Index, indices: list[int], *, seek: bool
) -> Iterator[tuple[int, av.VideoFrame]]:
    """These frames and some others, each with its position."""
    decoder, position = reading.stream.codec_context, 0
    packets = _packets_from(reading, index, 0) if reading.has_begun else reading.packets()
    shown = index.times[index.frames]
    reordered = index.reordered
    margin = _MARGIN_PACKETS if reordered or decoder.has_b_frames else 0
    # H.264 marks the frames that no other needs. HEVC's marks hold only within a temporal layer.
    skip = decoder.name == "h264" and reordered
    needed = index.near(indices, margin) if skip else None
    for run in index.runs(indices, margin):
        if seek and run.first - position > _SEEK_PACKETS:
            packets, position = _packets_from(reading, index, run.first), run.first
        part = _as_indexed(islice(packets, run.first - position, run.last + 1 - position), index, run.first)
        position = run.last + 1
        if run.last == 0 and not index.opening_matters and index.frames[indices[0]]:
            decoder.skip_frame = "ALL"  # Its settings are read, and its picture is not.
            list(_decode(decoder, part, None))
            decoder.skip_frame = "DEFAULT"
        else:
            for frame in _checked(_decode(decoder, part, needed), index, run, needed):
                yield int(shown.searchsorted(frame.pts or 0)), frame
        decoder.flush_buffers()


def _packets_from(reading: Reading, index: Index, first: int) -> Iterator[Packet]:
    """Demuxers land on other packets than they were asked for, so this aims early and reads on."""
    reading.container.seek(index.times.item(max(first - 2 * MAX_REORDER, 0)), stream=reading.stream)
    time = index.times.item(first)
    return dropwhile(lambda packet: packet.pts != time, reading.packets())


def _as_indexed(packets: Iterable[Packet], index: Index, first: int) -> Iterator[Packet]:
    for number, packet in enumerate(packets, first):
        if (
            number >= len(index.times)
            or packet.pts != index.times[number]
            or packet.size != index.sizes[number]
        ):
            raise _Doubt
        yield packet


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


def _decode_all(reading: Reading, canvas: Canvas) -> tuple[Timeline, list[range]]:
    """List the frames, and those that the decoder patched up or that may build on such a frame."""
    decoder, anchor, last_corrupt, harmed = reading.stream.codec_context, 0, None, False
    times, durations = array("q"), array("i")
    damaged: list[range] = []
    for count, frame in enumerate(_decode(decoder, reading.packets()), 1):
        # Damage reaches back over the B-frames just shown, and on to the next key.
        if frame.is_corrupt and not harmed:
            damaged.append(range(anchor, count))
        if frame.is_corrupt:
            last_corrupt = count
        harmed = frame.is_corrupt or (harmed and not frame.key_frame)
        if harmed:
            damaged[-1] = range(damaged[-1].start, count)
        if frame.pict_type != PictureType.B:
            anchor = count
        canvas.offer(count - 1, frame)
        if frame.pts is not None and (not times or frame.pts > times[-1]):
            times.append(frame.pts)
        durations.append(frame.duration if 0 < frame.duration < 1 << 31 else 0)
    count = len(durations)
    if last_corrupt and last_corrupt > count - MAX_REORDER and reading.format in _UNFRAMED:
        raise truncated("its last frames are incomplete")
    if count and len(times) == count:
        return timeline(np.asarray(times), durations[-1], reading.stream), damaged
    # Timestamps are missing or go back. A stream that states no rate has durations that FFmpeg made up.
    if count and decoder.framerate and all(durations):
        starts = np.cumsum(durations, dtype=np.int64) - durations
        return timeline(starts, durations[-1], reading.stream), damaged
    return Timeline(count), damaged


def _check_damage(damaged: list[range], indices: list[int] | range) -> None:
    for span in damaged:
        if any(index in span for index in indices):
            raise InputError(
                f"is damaged or truncated: frames {span[0]} to {span[-1]} do not decode cleanly. {COPY_AGAIN}"
            )
