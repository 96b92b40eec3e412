"""Count a stream's frames from its packets, and plan which packets a window needs."""

import math
from array import array
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from av.video.stream import VideoStream
from numpy.typing import NDArray

from prefeat.processing.video.file import Reading, truncated
from prefeat.processing.video.packets import Inspect, inspector
from prefeat.processing.video.rule import Timeline

# Containers that store when each frame is shown. For the others FFmpeg guesses.
_TIMED_FORMATS = ("mov", "matroska", "mpegts", "flv", "ivf")
# No codec holds back more frames than this, so a larger shift is a jump in the clock.
MAX_REORDER = 32


@dataclass
class Run:
    """Packets `first` to `last`, both included, which decode with no others."""

    first: int
    last: int


@dataclass(frozen=True)
class Index:
    """Packets are numbered in decoding order, and frames in display order."""

    times: NDArray[np.int64]
    """The timestamp of each packet."""
    sizes: NDArray[np.int32]
    """The bytes of each packet."""
    frames: NDArray[np.int32]
    """The packet of each frame."""
    entries: NDArray[np.intp]
    """The packets at which decoding can start."""
    opening_matters: bool = True
    """Whether the first picture must be decoded before any other."""

    @property
    def reordered(self) -> bool:
        return bool((self.frames[1:] < self.frames[:-1]).any())

    def near(self, indices: list[int], margin: int) -> set[int]:
        """The timestamps of the packets within `margin` of those of these frames."""
        packets = self.frames[indices][:, None] + np.arange(-margin, margin + 1)
        return set(self.times.take(packets.ravel(), mode="clip").tolist())

    def runs(self, indices: list[int], margin: int) -> list[Run]:
        """What to decode for these frames and `margin` packets after each, in order and without overlap."""
        packets = self.frames[indices]
        # By time, not position: in an open GOP, frames stored after a key but shown before it need the last.
        starts = self.entries[np.searchsorted(self.times[self.entries], self.times[packets], "right") - 1]
        # Old x264 streams name their encoder in packet 0 alone, and the decoder adapts to it.
        runs = [Run(0, 0)]
        for first, last in zip(starts.tolist(), (packets + margin).tolist(), strict=True):
            if first > runs[-1].last + 1:
                runs.append(Run(first, last))
            runs[-1].last = max(runs[-1].last, last)
        return runs


def scan(reading: Reading) -> tuple[Timeline, Index | None]:
    """Read every packet, decoding none. Give the likely frames, and an index unless there is a doubt."""
    inspect = _inspector(reading)
    times, sizes, hidden, entries = array("q"), array("i"), array("q"), array("q")
    count, corrupt, changed, opening_matters = 0, False, False, True
    last_time, last_duration = -math.inf, None
    for number, packet in enumerate(reading.packets()):
        count += not packet.is_discard
        corrupt = packet.is_corrupt
        if inspect is None:
            continue
        plain, clean, parameters, remarks = inspect(memoryview(packet))
        opening_matters = opening_matters if number else remarks
        time = packet.pts
        if corrupt or not plain or time is None or (number and packet.has_sidedata("new_extradata")):
            inspect = None
            continue
        times.append(time)
        sizes.append(packet.size)
        if packet.is_discard:
            hidden.append(number)
        elif time > last_time:
            last_time, last_duration = time, packet.duration
        # Once settings have changed inside the stream, only a key that repeats them is a place to start.
        if packet.is_keyframe and clean and (parameters or not changed):
            entries.append(number)
        changed |= parameters and number > 0
    if corrupt:
        raise truncated("its last frame is incomplete")
    index = _index(*map(np.asarray, (times, sizes, hidden, entries))) if inspect and count else None
    if index is None:
        return Timeline(count), None
    frames = timeline(index.times[index.frames], last_duration, reading.stream)
    return frames, replace(index, opening_matters=opening_matters)


def timeline(times: NDArray[np.int64], last_duration: int | None, stream: VideoStream) -> Timeline:
    """From the frames' rising timestamps. The last lasts as long as it says, or else as the one before it."""
    end = times[-1] + (last_duration or (times[-1] - times[-2] if len(times) > 1 else 1))
    ticks = np.append(times, end)
    ticks -= times[0]
    if not (tick := stream.time_base):
        return Timeline(len(times))
    return Timeline(len(times), ticks, Fraction(tick.numerator, tick.denominator))


def _inspector(reading: Reading) -> Inspect | None:
    decoder = reading.stream.codec_context
    timed = reading.format in _TIMED_FORMATS or (reading.format == "avi" and not decoder.has_b_frames)
    interlaced = decoder.field_order > 1
    if interlaced or not timed:
        return None
    return inspector(decoder.codec.canonical_name, decoder.extradata or b"")


def _index(
    times: NDArray[np.int64], sizes: NDArray[np.int32], hidden: NDArray[np.intp], entries: NDArray[np.intp]
) -> Index | None:
    if not len(entries) or entries[0] != 0:
        return None
    order = np.argsort(times)
    frames = order[~np.isin(order, hidden)] if len(hidden) else order
    doubt = (
        times[frames[0]] < times[0]  # Pictures that lead the first key lack their references.
        or not np.diff(times[order]).all()  # Repeated timestamps, as from an edit list with several cuts.
        or np.abs(order - np.arange(len(order))).max() > MAX_REORDER
        or (np.maximum.accumulate(times)[entries] != times[entries]).any()  # The clock went back at a key.
    )
    return None if doubt else Index(times, sizes, frames.astype(np.int32), entries)
