"""Which of a table's columns serves as each key, in each role and as each declared column."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from prefeat.common.errors import InputError
from prefeat.processing.inputs.raw import RawTable
from prefeat.processing.inputs.values import has_paths

USUAL_NAMES = {
    "id": ("id", "case_id", "sample_id", "prompt_id", "example_id", "uid", "uuid"),
    "media": (
        *("media", "media_path", "path", "file", "file_name", "file_path"),
        *("video", "video_name", "video_path", "video_file"),
        *("image", "image_name", "image_path", "image_file"),
    ),
    "text": ("text", "caption", "prompt", "sentence"),
    "messages": ("messages", "conversations", "conversation"),
    "input_ids": ("input_ids", "token_ids"),
    "loss_mask": ("loss_mask", "assistant_masks"),
    "labels": ("labels",),
}
ROLES = tuple(USUAL_NAMES)[1:]
CONTENTS = ("text", "messages", "input_ids")
"""The roles whose hash can be a row's id."""

Options = Mapping[str, str | None]
"""The user's own choice of a column, or None, for the id and the roles that have an option."""


def candidates(table: RawTable, role: str, options: Options, columns: Sequence[str] = ()) -> list[str]:
    """The columns that could have a role, for a teacher that reads `columns`."""
    if (option := options.get(role)) is not None:
        return [table.column(option)]
    if role in table.roles:
        return [table.roles[role]]
    found = table.matches(USUAL_NAMES[role])
    if role not in ("id", "media", "text"):
        return table.matches([role]) or found
    if role == "id":
        return found
    # A column that the teacher reads under its own name has another job, if that leaves a choice.
    others = table.matches(name for name in columns if name not in ROLES)
    found = [name for name in found if name not in others] or found
    packed = [name for name in found if name in table.packed]
    return packed if role == "media" and packed else found


class Choice:
    def __init__(
        self,
        table: RawTable,
        options: Options,
        per: Sequence[str],
        columns: Sequence[str],
        optional: Sequence[str] = (),
    ) -> None:
        self.table, self.options, self.columns = table, options, columns
        self.roles: dict[str, str] = {}
        for role in (*ROLES[1:], "media"):
            if found := self._role(role, needed=role in columns):
                self.roles[role] = found
        self.content = next((self.roles[role] for role in CONTENTS if role in columns), None)
        """The text, chat or token ids that the teacher reads."""
        self.hashed: str | None = None
        """The column whose hashes are the ids, if any."""
        self.by_media = False
        """Whether the ids are the names of the media, for want of a column of their own."""
        self.keys = {per[0]: self._id(per[0])}
        self.keys |= {name: table.column(name) for name in per[1:] if self._own([name])}
        present = [name for name in optional if name in self.roles or table.matches([name])]
        self.declared = {
            name: source for name in (*columns, *present) if (source := self._declared(name, per)) is not None
        }
        for source in (*self.keys.values(), *self.declared.values()):
            table.column(source)

    @property
    def unread_media(self) -> str | None:
        """The media column, if it gives the ids only where it can, and so blocks nothing."""
        media = self.roles.get("media")
        has_others = media in self.table.packed or (self.content is not None and len(self.keys) == 1)
        return media if self.by_media and has_others and media not in self.declared.values() else None

    def kept(self) -> dict[str, str]:
        """For each column that the store keeps beside the keys, a name that no key dimension has."""
        labels = self.labels()
        names = {}
        for source in self.table.arrays:
            if source in labels and (source not in self.roles.values() or source == labels[source]):
                continue
            names[source] = source
            while names[source] in self.keys or names[source] in self.table.arrays.keys() - {source}:
                names[source] += "_column"
        return names

    def labels(self) -> dict[str, str]:
        """The dimension that each key column labels."""
        return {source: name for name, source in self.keys.items() if source != self.hashed}

    def _own(self, names: Sequence[str]) -> list[str]:
        return [name for name in self.table.matches(names) if name not in self.table.added]

    def _role(self, role: str, *, needed: bool) -> str | None:
        found = candidates(self.table, role, self.options, self.columns)
        if role == "media" and not found and self.table.packed:
            # Any column of bytes will do, unless a teacher of texts would then give the rows other ids.
            if "text" not in self.roles or candidates(self.table, "id", self.options):
                found = list(self.table.packed)
            elif needed:
                raise self._no_single(role, list(self.table.packed))
        if needed and len(found) != 1:
            raise self._no_single(role, found)
        return found[0] if len(found) == 1 else None

    def _id(self, dimension: str) -> str:
        found = candidates(self.table, "id", self.options)
        if self.options["id"] is None and "id" not in self.table.roles:
            found = self._own([dimension]) or self._own([f"{dimension}_id"]) or found
        if len(found) > 1:
            raise self._no_single("id", found)
        return found[0] if found else self._id_from_content()

    def _id_from_content(self) -> str:
        table = self.table
        if "media" in self.roles:
            self.by_media = True
            return self.roles["media"]
        if self.content is None and (found := table.matches(USUAL_NAMES["media"])):
            raise self._no_single("media", found)
        first, *others = [name for name in table.arrays if name not in table.added]
        if not others and has_paths(table.arrays[first]):
            return first
        self.hashed = self.content or next((self.roles[x] for x in CONTENTS if x in self.roles), None)
        if self.hashed is None and (found := table.matches(USUAL_NAMES["text"])):
            raise self._no_single("text", found)
        if self.hashed is None and (others or first not in table.matches(self.columns)):
            raise self._no_single("id", [])
        self.hashed = self.hashed or first
        return self.hashed

    def _declared(self, name: str, per: Sequence[str]) -> str | None:
        if name in per and name not in self.roles and not self._own([name]):
            return None  # The label itself, which comes with the key.
        source = self.roles[name] if name in self.roles else self.table.column(name)
        if name in self.keys and (self.keys[name] != source or source == self.hashed):
            raise self.table.error(
                f"{name!r} is a column that the teacher reads, and a dimension labelled by another",
                "Rename the dimension, or make that column the id with id_column.",
            )
        return source

    def _no_single(self, role: str, found: list[str]) -> InputError:
        problem = f"expected the {role} column, such as {', '.join(USUAL_NAMES[role][:4])}"
        if found:
            problem = f"expected one {role} column, and any of {found} could be it"
        advice = f"Name it with {role}_column (--{role}-column)." if role in self.options else "Rename it."
        return self.table.error(problem, advice)
