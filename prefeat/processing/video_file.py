"""Open a local video file, choose its stream, and refuse it if it was cut short."""

import os
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from prefeat.store.errors import InputError

Packet: TypeAlias = "av.Packet[VideoStream]"
Read: TypeAlias = Callable[[int, int], bytes]

# Formats that hold their own frames. Playlists and image sequences name other files, so they are absent.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,dv,rm,gif,apng,yuv4mpegpipe,"
    "h264,hevc,m4v,mpegvideo,obu,av1,mp3,wav,flac,aac"
)
_COPY_AGAIN = "Copy or download it again, or leave it out."


@dataclass(frozen=True)
class Reading:
    """One pass over a stream, from its start, with a fresh decoder."""

    container: InputContainer
    stream: VideoStream

    @property
    def format(self) -> str:
        return self.container.format.name.partition(",")[0]

    def packets(self) -> Iterator[Packet]:
        """Packets in decoding order, without the empty ones that would end the decoder."""
        return (packet for packet in self.container.demux(self.stream) if packet.size)


@dataclass(frozen=True)
class Video:
    """An open file. Every pass reads this descriptor, so a file replaced meanwhile is never mixed in."""

    descriptor: int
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
            yield Reading(container, stream)

    def _open(self) -> InputContainer:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        # FFmpeg never sees the name, so it cannot take it for a URL or a pattern.
        options = {"fd": str(self.descriptor), "protocol_whitelist": "fd", "format_whitelist": _FORMATS}
        try:
            return av.open("fd:", container_options=options, metadata_errors="replace")
        except av.FFmpegError as error:
            raise InputError(
                f"expected a video, found a file that is truncated, damaged or of another kind, such as a "
                f"playlist or an image ({error.strerror}). {_COPY_AGAIN}"
            ) from error


@contextmanager
def open_video(path: str | os.PathLike[str], stream: int | None) -> Iterator[Video]:
    """Open a file. Whatever is wrong with it, now or inside the block, is an `InputError` that names it."""
    name = os.fsdecode(path)
    try:
        _check_regular(name)
        with open(name, "rb", buffering=0) as file:
            _check_size(file.fileno())
            yield Video(file.fileno(), stream)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error.__cause__
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise InputError(f"{name}: is damaged or truncated ({error.strerror}). {_COPY_AGAIN}") from error
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror}). Give a local file's path.") from error


def truncated(found: str) -> InputError:
    return InputError(f"is truncated: {found}. {_COPY_AGAIN}")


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
        raise InputError(f"expected {expected}, found {found}. Choose one with the stream option.")
    stream = streams[choice or 0]
    if stream.codec_context is None:
        raise InputError("this FFmpeg has no decoder for its video codec. Convert it, or leave it out.")
    return stream


def _describe(stream: VideoStream) -> str:
    return f"{stream.name} {stream.width}x{stream.height}" if stream.codec_context else "unknown codec"


def _check_size(descriptor: int) -> None:
    """FFmpeg ends most cut files without an error, and the lower count would move the window."""
    size = os.fstat(descriptor).st_size
    if size == 0:
        raise truncated("it is empty")
    declared = _declared_size(lambda at, length: os.pread(descriptor, length, at).ljust(length, b"\0"), size)
    if declared > size:
        raise truncated(f"expected at least {declared} bytes by its own structure, found {size}")


def _declared_size(read: Read, size: int) -> int:
    """The least size that the container's framing implies, or 0 where it says nothing."""
    head = read(0, 1024)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return _mp4_size(read, size)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska_size(read, size)
    if head.startswith(b"RIFF"):
        return _riff_size(read)
    if head.startswith(b"\x30\x26\xb2\x75"):
        return _asf_size(head)
    if head.startswith(b"FLV\x01"):
        return _flv_size(read, size)
    for first, step in ((0, 188), (4, 192)):
        if set(head[first::step]) == {0x47}:  # A transport stream is whole packets.
            return size + -size % step
    return 0


def _mp4_size(read: Read, size: int) -> int:
    at = 0
    while at < size:
        length, kind, long_length = struct.unpack(">I4sQ", read(at, 16))
        length = long_length if length == 1 else length
        # Cameras append trailers that are no boxes, so only the boxes that matter may overrun.
        if length < 8 or (at + length > size and kind not in (b"mdat", b"moov", b"moof")):
            return 0
        at += length
    return at


def _matroska_size(read: Read, size: int) -> int:
    at = 0
    while at < size:
        head = read(at, 12)
        id_bytes = 9 - head[0].bit_length()
        length_bytes = 9 - head[min(id_bytes, 4)].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return 0
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
        # A live recording leaves the lengths of its outer elements open; their children have lengths.
        at += id_bytes + length_bytes + (0 if length == unknown else length)
        if head.startswith(b"\x18\x53\x80\x67") and length != unknown:  # The segment holds everything.
            break
    return at


def _riff_size(read: Read) -> int:
    at = 0
    while (head := read(at + at % 2, 8)).startswith(b"RIFF"):
        length = int.from_bytes(head[4:], "little")
        if length == 0xFFFFFFFF:  # Written to a pipe.
            return 0
        at += at % 2 + 8 + length
    return at


def _asf_size(head: bytes) -> int:
    at = head.find(b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11")  # The file properties object.
    broadcast = int.from_bytes(head[at + 88 : at + 89]) & 1
    return 0 if at < 0 or broadcast else int.from_bytes(head[at + 40 : at + 48], "little")


def _flv_size(read: Read, size: int) -> int:
    at = int.from_bytes(read(5, 4))
    while at + 4 < size and (head := read(at + 4, 4))[0] in (8, 9, 18):
        at += 15 + int.from_bytes(head[1:])
    return at
