"""An exhaustive check of a model of the commit protocol, as log.py, rewrite.py and repair.py run it.

One shard has two files. Each step is one file-system call, and every order of the processes' steps is tried.
The promises are checked in every state, so a crash (no further step) and a pause of any length are covered.
So is a power loss, which forgets the commits that were not synced. Staged files are taken to be synced before
their commit is linked, which test_crashes.py checks on the real calls.
"""

from collections import deque
from typing import NamedTuple

import pytest

FIELDS = (0, 1)
SLOTS = 3


class Violation(Exception):
    pass


class Commit(NamedTuple):
    files: tuple | None
    """The id of its files: (generation, process)."""
    runs: tuple
    """The process whose record is in each slot."""
    versions: tuple


class World(NamedTuple):
    commits: tuple
    synced: int
    """The newest generation that a power loss would keep."""
    placed: tuple
    """(id, runs) of each field's file."""
    folders: frozenset
    staged: frozenset
    """(id, field, runs)"""
    emptied: int = 0
    """The newest commit that has been replaced by an empty file. The model keeps one whole, the code two."""

    @property
    def newest(self):
        return len(self.commits) - 1

    def staged_file(self, files, field):
        return next(((files, runs) for *place, runs in self.staged if place == [files, field]), None)

    def without(self, files):
        kept = frozenset(file for file in self.staged if file[0] != files)
        return self._replace(folders=self.folders - {files}, staged=kept)

    def with_folder(self, files):
        return self._replace(folders=self.folders | {files})


class Process(NamedTuple):
    role: str
    slot: int
    name: int
    step: str
    base: int = 0
    seen: int = 0
    own: tuple | None = None
    """Its staging folder."""
    target: tuple | None = None
    """The folder that a cleaner is after."""
    field: int = 0
    look: int = 0
    read: tuple = ()

    def to(self, step, **changes):
        return self._replace(step=step, **changes)

    def end(self):
        return Process(self.role, self.slot, self.name, "done")


def replaced(items, at, value):
    return (*items[:at], value, *items[at + 1 :])


class Model:
    """Each step returns the next world and the process's next state. `flaw` weakens one of them."""

    def __init__(self, flaw=None):
        self.flaw = flaw

    def start(self, world, me):
        """`Writer.begin` notes the record's version, and opens a spool."""
        me = me._replace(seen=world.commits[-1].versions[me.slot]) if me.role in ("write", "discard") else me
        if me.role != "write":
            return self.newest(world, me)
        own = (world.newest + 1, me.name)
        return world.with_folder(own), me.to("newest", own=own)

    def newest(self, world, me):
        step = "open" if me.role == "read" else "sync"
        return world, me.to(step, base=world.newest, field=0, look=0, read=())

    def sync(self, world, me):
        """`Log.settle`, down to `sweep`."""
        if 0 < me.base <= world.emptied:
            return self._look_again(world, me)
        if self.flaw == "no settling before a commit" and self._applies(world, me):
            return world, me.to("stage")
        if self.flaw != "no sync before moving":
            world = world._replace(synced=world.newest)
        if world.commits[me.base].files in world.folders:
            return world, me.to("move", field=0)
        return self.settled(world, me)

    def _look_again(self, world, me):
        """`Log.read_from`: the commit that was found has been emptied before it was read."""
        if world.newest == me.base or self.flaw == "no look past an emptied commit":
            raise Violation("a sound store was reported as damaged")
        return self.newest(world, me)

    def move(self, world, me):
        files = world.commits[me.base].files
        if self.flaw == "moving what no commit names":
            files = max(world.folders, default=files)
        if file := world.staged_file(files, me.field):
            world = world._replace(placed=replaced(world.placed, me.field, file))
            if self.flaw != "copying in place of moving":
                world = world._replace(staged=world.staged - {(files, me.field, file[1])})
        return world, me.to("sweep", field=0) if me.field == FIELDS[-1] else me.to("move", field=me.field + 1)

    def sweep(self, world, me):
        if self.flaw != "copying in place of moving":
            world = world.without(world.commits[me.base].files)
        world = world._replace(synced=max(world.synced, me.base), emptied=max(world.emptied, me.base - 1))
        return self.settled(world, me)

    def _applies(self, world, me):
        """`Change.applies_to`"""
        base = world.commits[me.base]
        if self.flaw == "the last record wins" and me.role == "write":
            return base.runs[me.slot] != me.name
        return base.versions[me.slot] == me.seen and (base.runs[me.slot] is None) == (me.role == "write")

    def settled(self, world, me):
        base = world.commits[me.base]
        if base.files and any(not file or file[0][0] < base.files[0] for file in world.placed):
            raise Violation("settling left an older file in place")
        if me.role == "clean" and me.base >= me.target[0]:
            return world, me.end() if base.files == me.target else me.to("delete")
        if me.role == "clean":
            return world, me.to("stage")
        if me.role != "settle" and self._applies(world, me):
            return world, me.to("stage")
        if me.role == "write" and base.runs[me.slot] is None and base.versions[me.slot] == me.seen:
            raise Violation("a writer reported a record that was never stored")
        if world.synced < me.base:
            raise Violation("a commit was reported before it was durable")
        return world, me.to("last_drop") if me.own else me.end()

    def stage(self, world, me):
        """`Rewrite.attempt` uses the spool if it was named for this generation, and else a new folder."""
        if world.newest > me.base:
            return world, me.to("drop")
        own = (me.base + 1, me.name)
        if me.own != own:
            world = world.with_folder(own)
        if me.own not in (None, own):  # the spool goes later, and nothing names it until then
            world = world.without(me.own)
        return world, me.to("link" if me.role == "clean" else "open", own=own, field=0, look=0)

    def _next_runs(self, me, runs):
        return replaced(runs, me.slot, me.name if me.role == "write" else None)

    def open(self, world, me):
        """`StoredStage.open` tries the placed file, the staged one, and the placed one again."""
        if me.role == "read" and not (me.field or me.look) and 0 < me.base <= world.emptied:
            return self._look_again(world, me)
        base = world.commits[me.base]
        wanted = (
            base.runs[me.slot] is not None if me.role == "read" else any(replaced(base.runs, me.slot, None))
        )
        if not wanted:
            return (world, me.end()) if me.role == "read" else self._opened(world, me, base.runs)
        file = world.staged_file(base.files, me.field) if me.look == 1 else world.placed[me.field]
        if file and (file[0] == base.files or self.flaw == "no check of a file's id"):
            return self._opened(world, me, file[1])
        last = 1 if self.flaw == "no second look at the placed file" else 2
        return world, me.to("doubt", look=0) if me.look == last else me.to("open", look=me.look + 1)

    def _opened(self, world, me, runs):
        last = me.field == FIELDS[-1]
        if me.role == "read":
            read = (*me.read, runs[me.slot])
            if set(read) != {world.commits[me.base].runs[me.slot]}:
                raise Violation("a reader mixed two runs")
            return world, me.end() if last else me.to("open", field=me.field + 1, look=0, read=read)
        if me.own not in world.folders:
            return self._lost_staging(world, me)
        world = world._replace(staged=world.staged | {(me.own, me.field, self._next_runs(me, runs))})
        return world, me.to("link", field=0, look=0) if last else me.to("open", field=me.field + 1, look=0)

    def _lost_staging(self, world, me):
        """A writer raises, having promised nothing."""
        return world, me.to("drop") if me.role == "clean" else me.end()

    def doubt(self, world, me):
        if world.newest == me.base:
            raise Violation("a sound store was reported as damaged")
        return self.newest(world, me) if me.role == "read" else (world, me.to("drop", field=0))

    def link(self, world, me):
        """`Staging.offer`. What the call returns is not used."""
        if me.own not in world.folders:
            return self._lost_staging(world, me)
        commit = base = world.commits[me.base]
        if me.role != "clean":
            versions = replaced(base.versions, me.slot, me.base + 1)
            commit = Commit(me.own, self._next_runs(me, base.runs), versions)
        if world.newest == me.base or self.flaw == "renaming in place of linking":
            if world.newest > me.base and world.synced > me.base:
                raise Violation("a durable commit was replaced")
            world = world._replace(commits=replaced(world.commits, me.base + 1, commit))
        if self.flaw == "believing a link that says it exists":
            world = world.without(me.own)
        if self.flaw == "emptying before the sync":
            world = world._replace(emptied=me.base)
        return world, me.to("drop")

    def drop(self, world, me):
        """`Staging.drop`. Only its owner can link a folder's commit, so looking and deleting are one step."""
        if me.own and (world.newest < me.own[0] or world.commits[me.own[0]].files != me.own):
            world = world.without(me.own)
        return world, me.to("newest", own=None, base=0)

    def last_drop(self, world, me):
        return self.drop(world, me)[0], me.end()

    def choose(self, world, me):
        """`repair.clean` found the folder in `me.target`, and looks for the commit of its generation."""
        if world.newest >= me.target[0]:
            return world, me.to("delete" if self.flaw == "cleaning without reading the commit" else "newest")
        if self.flaw == "cleaning without taking the generation":
            return world, me.to("delete")
        return world, me.to("sync", base=me.target[0] - 1)

    def delete(self, world, me):
        """File by file, while the folder's owner may still add to it."""
        if file := min((file for file in world.staged if file[0] == me.target), key=str, default=None):
            return world._replace(staged=world.staged - {file}), me
        return world.without(me.target), me.end()

    def successors(self, world, me):
        if me.role == "clean" and me.step == "start":
            return [(world, me.to("choose", target=files)) for files in world.folders]
        return [] if me.step == "done" else [getattr(self, me.step)(world, me)]


def check(world, processes):
    if world.emptied and world.emptied >= world.synced:
        raise Violation("the newest durable commit is empty")
    for commit in world.commits[world.synced :]:
        for field in FIELDS if commit.files else ():
            if (commit.files, commit.runs) not in (
                world.placed[field],
                world.staged_file(commit.files, field),
            ):
                raise Violation("a commit's file is lost, or holds other records")
    for before, after in zip(world.commits[-2:-1], world.commits[-1:], strict=False):
        if any(old and new and old != new for old, new in zip(before.runs, after.runs, strict=True)):
            raise Violation("a record was replaced")
        dropped = {slot for slot in range(SLOTS) if before.runs[slot] and not after.runs[slot]}
        if dropped - {process.slot for process in processes if process.role == "discard"}:
            raise Violation("a neighbour was lost")
    newest = world.commits[-1]
    idle = all(process.step == "done" for process in processes)
    if idle and newest.files and any(not file or file[0] != newest.files for file in world.placed):
        raise Violation("an idle store is not plain Zarr")


NONE = Commit(None, (None,) * SLOTS, (0,) * SLOTS)
FIRST = Commit((1, -1), replaced(NONE.runs, SLOTS - 1, -1), replaced(NONE.versions, SLOTS - 1, 1))
STARTS = {
    "empty": World((NONE,), 0, (None,) * len(FIELDS), frozenset(), frozenset()),
    "used": World((NONE, FIRST), 1, (FIRST[:2],) * len(FIELDS), frozenset(), frozenset()),
    "unsettled": World(  # its writer died right after the link
        (NONE, FIRST),
        0,
        (None,) * len(FIELDS),
        frozenset([FIRST.files]),
        frozenset((FIRST.files, field, FIRST.runs) for field in FIELDS),
    ),
}


def explore(cast, start="used", flaw=None):
    """Visit every state of a cast like "write:0 read:0". A shard that is not empty has its last record."""
    model, world = Model(flaw), STARTS[start]
    parts = [part.partition(":") for part in cast.split()]
    processes = [
        Process(role, int(slot or 0), name, "start") for name, (role, _, slot) in enumerate(parts, 1)
    ]
    # States are tuples of small numbers, and each step of a process in a world is worked out once.
    numbers, values, moves = {}, [], {}

    def number(value):
        if value not in numbers:
            numbers[value] = len(values)
            values.append(value)
        return numbers[value]

    pending = deque([tuple(map(number, [world, *processes]))])
    seen, checked = set(pending), set()
    while pending:
        state = pending.popleft()
        stuck = True
        for at in range(1, len(state)):
            if (key := (state[0], state[at])) not in moves:
                found = model.successors(values[state[0]], values[state[at]])
                moves[key] = [(number(world), number(me)) for world, me in found]
            for world, me in moves[key]:
                stuck, after = False, (world, *state[1:at], me, *state[at + 1 :])
                if after not in seen:
                    seen.add(after)
                    pending.append(after)
        if stuck or state[0] not in checked:
            checked.add(state[0])
            check(values[state[0]], [values[me] for me in state[1:]])
    return len(seen)


@pytest.mark.parametrize(
    "cast",
    [
        "write:0 write:0 read:0",
        "write:0 write:1 read:2",
        "write:0 write:1 settle",
        "write:0 write:1 clean",
        "write:0 clean clean",
        "discard:2 write:2 read:2",
        "discard:2 write:2 clean",
        "write:0 write:0 write:1",
    ],
)
@pytest.mark.parametrize("start", STARTS)
def test_the_protocol_keeps_its_promises(cast, start):
    assert explore(cast, start) > 100


@pytest.mark.long
@pytest.mark.parametrize("start", ["empty", "used"])
@pytest.mark.parametrize("other", ["read:0", "settle", "clean"])
@pytest.mark.parametrize("writers", ["write:0 write:0 write:1", "write:0 discard:2 write:2"])
def test_three_writers_and_one_more(writers, other, start):
    print(f"{writers} {other}, {start}: {explore(f'{writers} {other}', start):,} states")


@pytest.mark.parametrize(
    ("flaw", "cast", "harm"),
    [
        ("no settling before a commit", "write:0 write:1", "file is lost|older file"),
        ("no sync before moving", "write:0", "file is lost"),
        ("copying in place of moving", "write:0 write:1", "older file"),
        ("moving what no commit names", "write:0 write:1", "file is lost|older file"),
        ("the last record wins", "write:0 write:0", "record was replaced"),
        ("no check of a file's id", "write:0 read:0", "mixed two runs"),
        ("no second look at the placed file", "write:0 read:2", "reported as damaged"),
        ("renaming in place of linking", "write:0 write:1", "commit was replaced"),
        ("believing a link that says it exists", "write:0", "file is lost"),
        ("emptying before the sync", "write:0", "commit is empty"),
        ("no look past an emptied commit", "write:0 read:2", "reported as damaged"),
        ("cleaning without taking the generation", "write:0 clean", "file is lost"),
        ("cleaning without reading the commit", "write:0 clean", "file is lost"),
    ],
)
def test_each_weaker_protocol_is_caught(flaw, cast, harm):
    explore(cast)
    with pytest.raises(Violation, match=harm):
        explore(cast, flaw=flaw)
