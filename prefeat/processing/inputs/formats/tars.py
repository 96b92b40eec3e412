"""WebDataset tars, in which the files that share a name up to its first dot are one sample."""

from __future__ import annotations

import json
import re
import tarfile
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from prefeat.common.errors import InputError
from prefeat.processing.inputs.archives import ENTRY, Archive, Stamp, Stream
from prefeat.processing.inputs.lines import caption_text, codec_of, open_bytes
from prefeat.processing.inputs.raw import HEAD_ROWS, Part, RawTable, Reading, loose, named_table
from prefeat.processing.inputs.vectors import to_column, transpose, vector

_KEY = "__key__"
_TEXTS = ("txt", "text", "caption")
_NAME = re.compile(r"(?:\./)?(?!__[^/]*__/)(?P<key>(?:.*/)?[^./]+)\.(?P<ending>[^/]+)", re.DOTALL)


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """tarfile takes a damaged header for the end of the archive, without a word."""
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(error) from None


def _members(path: str | Path) -> Generator[tuple[tarfile.TarInfo, tarfile.TarFile], None, None]:
    """Zeros do not end it, since tars are joined with `cat`."""
    mode: Any = "r|" if codec_of(path) else "r:"
    try:
        with (
            open_bytes(path) as file,
            tarfile.open(None, mode, file, 1 << 16, tarinfo=_Header, ignore_zeros=True) as tar,
        ):
            end = 0
            for member in iter(tar.next, None):
                end = tar.offset
                if not member.isdir():
                    yield member, tar
                tar.members.clear()  # type: ignore[attr-defined]
            if tar.offset == end:
                raise tarfile.ReadError("it lacks its end mark")
    except tarfile.TarError as error:
        raise InputError(f"{path}: cannot be read as a tar ({error}). Copy or download it again.") from error


def _is_plain(member: tarfile.TarInfo) -> bool:
    return member.isreg() and not member.issparse()


def _content(member: tarfile.TarInfo, tar: tarfile.TarFile) -> bytes | None:
    return file.read() if _is_plain(member) and (file := tar.extractfile(member)) else None


@dataclass(frozen=True)
class _CompressedTar(Stream):
    def batches(self, block: int) -> Iterator[list[bytes | None]]:
        return ([_content(member, tar)] for member, tar in _members(self.path))


@dataclass
class _Sample:
    key: str
    values: dict[str, Any] = field(default_factory=dict)
    """What is read now, by ending."""
    files: dict[str, Any] = field(default_factory=dict)
    """The entries of the others, by ending."""


def read_tar(path: Path, shard: str, reading: Reading) -> RawTable:
    samples = _samples(path, shard, reading)
    rows = [_row(sample, reading) for sample in samples]
    files = transpose([_with_media(path, sample, reading) for sample in samples])
    columns = {name: to_column(values, is_json=True) for name, values in transpose(rows).items()}
    columns |= {name: vector(entries, ENTRY) for name, entries in files.items()}
    table = named_table(path, columns, columns.values(), Part(len(rows), "sample", columns.get(_KEY)))
    roles = {"id": [_KEY], "media": ["media"], "text": _TEXTS}
    table.roles = {
        role: name for role, names in roles.items() for name in names[::-1] if name in table.arrays
    }
    return table


def _samples(path: Path, shard: str, reading: Reading) -> list[_Sample]:
    """A sample's files need not be neighbours, as in a tar of a folder."""
    kind = _CompressedTar if codec_of(path) else Archive
    archive = reading.archives.add(kind(str(path.absolute()), Stamp.of(path.stat())), shard)
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    with closing(_members(path)) as members:
        for number, (member, tar) in enumerate(members):
            if (name := _NAME.fullmatch(member.name)) is None:
                continue
            key, ending = name["key"], name["ending"].lower()
            sample = latest.get(key)
            if sample is None or ending in sample.values or ending in sample.files:
                if reading.head and len(samples) == HEAD_ROWS:
                    break
                sample = latest[key] = _Sample(key)
                samples.append(sample)
            if ending in (*_TEXTS, "cls", "json") or loose(ending) in reading.whole:
                sample.values[ending] = _value(ending, _content(member, tar))
            else:
                text = f"{shard}/{key}.{name['ending']}".encode(errors="backslashreplace").decode()
                entry = (text, archive, number, member.offset_data, member.size)
                sample.files[ending] = entry if _is_plain(member) else None
    return samples


def _value(ending: str, content: bytes | None) -> Any:
    """What cannot be parsed stays text, which blocks only a teacher that reads it."""
    if content is None or ending not in (*_TEXTS, "cls", "json"):
        return content
    text = caption_text(content)
    if ending not in _TEXTS:
        with suppress(ValueError, RecursionError):
            return int(text) if ending == "cls" else json.loads(text)
    return text


def _row(sample: _Sample, reading: Reading) -> dict[str, Any]:
    """The fields of its JSON are columns too."""
    row = {_KEY: sample.key} | sample.values
    if not isinstance(fields := row.get("json"), dict):
        return row
    if "json" not in reading.whole:
        del row["json"]
    return row | {name: value for name, value in fields.items() if name not in row}


def _with_media(path: Path, sample: _Sample, reading: Reading) -> dict[str, Any]:
    """The one file that the teacher takes is `media`. `1.jpg` goes before `1.mask.png`."""
    found = [ending for ending in sample.files if f".{ending}".endswith(reading.suffixes or "")]
    asked = [ending for ending in found if loose(ending) in reading.known]
    found = [ending for ending in found if ending not in asked] or found
    found = [ending for ending in found if "." not in ending] or found
    if len(found) > 1 and reading.needs_media and not asked:
        raise InputError(
            f"{path}, sample {sample.key!r}: expected one media file, found {found[:8]}. "
            "Name its ending with media_column (--media-column)."
        )
    if not found:
        return sample.files
    others = {
        ending: entry for ending, entry in sample.files.items() if ending != found[0] or ending in asked
    }
    return others | {"media": sample.files[found[0]]}
