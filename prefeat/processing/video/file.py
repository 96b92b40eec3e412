"""Open a local video file, choose its stream, and refuse it if it was cut short."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import av
from av.codec.context import Flags
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from prefeat.common.errors import InputError
from prefeat.common.packed import AnyFile, PackedFile, as_file
from prefeat.processing.video.crop import Crop, matroska_crop, mp4_crop
from prefeat.processing.video.elements import reader
from prefeat.processing.video.size import declared_size

Packet: TypeAlias = "av.Packet[VideoStream]"

# Formats that hold their own frames. Playlists and image sequences name other files, so they are absent.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,dv,rm,gif,apng,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,obu,av1,mp3,wav,flac,aac"
)
# PyAV 18 refuses a file whose tags are not UTF-8, unless it is told not to. 19 has no such option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
COPY_AGAIN = "Copy or download it again, or leave it out."


@dataclass
class Reading:
    """A stream, opened at its start with a fresh decoder."""

    container: InputContainer
    stream: VideoStream
    video: "Video"
    has_begun: bool = False

    @property
    def format(self) -> str:
        return self.container.format.name.partition(",")[0]

    @property
    def crop(self) -> Crop:
        """The container's. The decoder applies the stream's own."""
        read, size = reader(self.video.descriptor, self.video.size), self.video.size
        if self.format == "mov":
            return mp4_crop(read, size, self.stream.id)
        place = sum(other.index < self.stream.index for other in self.container.streams.video)
        return matroska_crop(read, size, place) if self.format == "matroska" else Crop()

    def packets(self) -> Iterator[Packet]:
        """Packets in decoding order, without the empty ones that would end the decoder."""
        self.has_begun = True
        try:
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)
        except IndexError:
            return  # After the last packet, PyAV trips over streams that appeared in mid-file.
        except av.error.MemoryError as error:
            raise InputError(f"is damaged: it declares a packet too large to read. {COPY_AGAIN}") from error


@dataclass(frozen=True)
class Video:
    """An open file. Every pass reads this descriptor, so a file replaced meanwhile is never mixed in."""

    descriptor: int
    size: int
    stream: int | None

    @contextmanager
    def read(self) -> Iterator[Reading]:
        with self._open() as container:
            stream = _choose_stream(container, self.stream)
            for other in container.streams:
                if other.index != stream.index:
                    other.discard = Discard.all
            # Callers run files in parallel. One thread costs the least CPU and reports every error.
            stream.codec_context.thread_count = 1
            # FFmpeg otherwise applies a crop on the left only as far as the rows stay aligned in memory.
            stream.codec_context.flags |= Flags.unaligned
            yield Reading(container, stream, self)

    def _open(self) -> InputContainer:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        # FFmpeg never sees the name, so it cannot take it for a URL or a pattern.
        options = {"fd": str(self.descriptor), "protocol_whitelist": "fd", "format_whitelist": _FORMATS}
        try:
            container: InputContainer = av.open("fd:", container_options=options, **_ANY_TAGS)
        except av.FFmpegError as error:
            raise InputError(
                f"expected a video, found a file that is truncated, damaged or of another kind, such as a "
                f"playlist or an image ({error.strerror}). {COPY_AGAIN}"
            ) from error
        return container


@contextmanager
def open_video(path: AnyFile, stream: int | None) -> Iterator[Video]:
    """Open a file. Whatever is wrong with it, now or inside the block, is an `InputError` that names it."""
    name = str(path) if isinstance(path, PackedFile) else os.fsdecode(path)
    try:
        if not isinstance(path, PackedFile):
            _check_regular(name)
        with as_file(path).open("rb") as file:
            descriptor = file.fileno()
            yield Video(descriptor, _whole_size(descriptor), stream)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error.__cause__
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise InputError(f"{name}: is damaged or truncated ({error.strerror}). {COPY_AGAIN}") from error
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror}). Give a local file's path.") from error


def truncated(found: str) -> InputError:
    return InputError(f"is truncated: {found}. {COPY_AGAIN}")


def _check_regular(name: str) -> None:
    # Before opening, because opening a pipe would wait for its writer.
    if "\0" in name or not stat.S_ISREG(os.stat(name).st_mode):
        raise InputError("is not a regular file. Give a video file's path.")


def _choose_stream(container: InputContainer, choice: int | None) -> VideoStream:
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    # Some tools store a cover as an ordinary track of one picture.
    streams = [s for s in streams if s.frames != 1] or streams
    if not streams:
        found = ", ".join("cover art" if s.type == "video" else s.type for s in container.streams)
        raise InputError(f"expected a video stream, found {found or 'no streams'}. Leave this file out.")
    if len(streams) > 1 if choice is None else choice >= len(streams):
        expected = "one video stream" if choice is None else f"video stream {choice}"
        found = ", ".join(f"{i} ({_describe(s)})" for i, s in enumerate(streams))
        raise InputError(
            f"expected {expected}, found {found}. Choose one with --stream (stream= in Python), "
            "which takes a new store or stage."
        )
    stream = streams[choice or 0]
    if stream.codec_context is None:
        raise InputError("this FFmpeg has no decoder for its video codec. Convert it, or leave it out.")
    return stream


def _describe(stream: VideoStream) -> str:
    decoder = stream.codec_context
    return f"{decoder.name} {decoder.width}x{decoder.height}" if decoder else "unknown codec"


def _whole_size(descriptor: int) -> int:
    """FFmpeg ends most cut files without an error, and the lower count would move the window."""
    size = os.fstat(descriptor).st_size
    if size == 0:
        raise truncated("it is empty")
    declared = declared_size(reader(descriptor, size), size)
    if declared > size:
        raise truncated(f"expected at least {declared} bytes by its own structure, found {size}")
    return size
