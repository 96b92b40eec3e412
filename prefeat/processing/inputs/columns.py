"""Which of a table's columns serves as each key, as the media, as the text and as each declared column."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from prefeat.common.errors import InputError
from prefeat.processing.inputs.raw import Columns, RawTable
from prefeat.processing.inputs.values import has_paths

USUAL_NAMES = {
    "id": ("id", "case_id", "sample_id", "prompt_id", "example_id", "uid", "uuid"),
    "media": (
        *("media", "media_path", "path", "file", "file_name", "file_path"),
        *("video", "video_name", "video_path", "video_file"),
        *("image", "image_name", "image_path", "image_file"),
    ),
    "text": ("text", "caption", "prompt", "sentence"),
}
ROLES = ("media", "text")


class Choice:
    """`options` holds the user's own choice, or None, for "id", "media" and "text"."""

    def __init__(
        self, table: RawTable, options: Mapping[str, str | None], per: Sequence[str], columns: Sequence[str]
    ) -> None:
        self.table, self.options, self.columns = table, options, columns
        self.roles = {role: name for role in ROLES if (name := self._role(role, needed=role in columns))}
        self.hashed: str | None = None
        """The text column, if the ids are its hashes."""
        self.keys = {per[0]: self._id(per[0])}
        self.keys |= {name: self.table.column(name) for name in per[1:] if self.table.matches([name])}
        self.declared = {
            name: source for name in columns if (source := self._declared(name, per)) is not None
        }

    def kept(self) -> tuple[Columns, dict[str, str]]:
        """The columns to keep beside the keys, and the roles, under names that no key dimension has."""
        labels = {source: name for name, source in self.keys.items() if source != self.hashed}
        names = {}
        for source in self.table.columns:
            if source in labels and (source not in self.roles.values() or source == labels[source]):
                continue
            names[source] = source
            while names[source] in self.keys or names[source] in self.table.columns.keys() - {source}:
                names[source] += "_column"
        kept = {name: self.table.columns[source] for source, name in names.items()}
        return kept, {role: (labels | names)[source] for role, source in self.roles.items()}

    def _role(self, role: str, *, needed: bool) -> str | None:
        if (option := self.options[role]) is not None:
            return self.table.column(option)
        found = self.table.matches(USUAL_NAMES[role])
        # A column that the teacher reads under its own name has another job, if that leaves a choice.
        others = self.table.matches(name for name in self.columns if name not in ROLES)
        found = [name for name in found if name not in others] or found
        if needed and len(found) != 1:
            raise self._no_single(role, found)
        return found[0] if len(found) == 1 else None

    def _id(self, dimension: str) -> str:
        if (option := self.options["id"]) is not None:
            return self.table.column(option)
        found = self.table.matches([dimension]) or self.table.matches([f"{dimension}_id"])
        found = found or self.table.matches(USUAL_NAMES["id"])
        if len(found) > 1:
            raise self._no_single("id", found)
        return found[0] if found else self._id_from_content()

    def _id_from_content(self) -> str:
        if "media" in self.roles:
            return self.roles["media"]
        if found := self.table.matches(USUAL_NAMES["media"]):
            raise self._no_single("media", found)
        first, *others = self.table.columns
        if not others and (self.table.is_folder or has_paths(self.table.columns[first])):
            return first
        if "text" not in self.roles and (found := self.table.matches(USUAL_NAMES["text"])):
            raise self._no_single("text", found)
        if "text" not in self.roles and (others or first not in self.table.matches(self.columns)):
            raise self._no_single("id", [])
        self.hashed = self.roles.get("text", first)
        return self.hashed

    def _declared(self, name: str, per: Sequence[str]) -> str | None:
        if name in per and name not in ROLES and not self.table.matches([name]):
            return None  # The label itself, which comes with the key.
        source = self.roles[name] if name in ROLES else self.table.column(name)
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
        return self.table.error(problem, f"Name it with {role}_column (--{role}-column).")
