"""An exhaustive check of a model of dropping a stage, as catalog.py and dropping.py run it.

The old stage has left the schema. Droppers delete its files, a writer of it wakes at any moment, and a new
stage takes its array's name. Each step is one file-system call, and every order of the steps is tried.
"""

from typing import NamedTuple

import pytest


class World(NamedTuple):
    staging: str = "folder"
    """The old stage's: "folder", "staged" with a file in it, "absent" or "blocked"."""
    bin: str = "absent"
    array: str | None = "old"
    """Whose file has the array's name."""
    pending: bool = True
    """Whether the newest schema says that the drop is not finished."""
    written: bool = False


def block(name, flaw):
    """`Disk.block`: delete the folder, then make a file there, and start again if the folder is back."""

    def delete(world):
        return world._replace(**{name: "absent"}) if getattr(world, name) != "blocked" else world, 1

    def create(world):
        if flaw == f"no block of the {name}":
            return world, 1
        return (
            (world._replace(**{name: "blocked"}), 1)
            if getattr(world, name) in ("absent", "blocked")
            else (world, -1)
        )

    return [delete, create]


def step(change):
    return lambda world: (change(world), 1)


def finish(flaw):
    """`Catalog.change`, which finishes a pending drop before it commits anything."""
    steps = [
        *block("staging", flaw),
        step(lambda w: w._replace(bin="folder") if w.bin == "absent" else w),
        step(lambda w: w._replace(array=None) if w.bin == "folder" or flaw == "deleting in place" else w),
        *block("bin", flaw),
        step(lambda w: w._replace(pending=False)),
    ]
    return [lambda world: (world, 1 if world.pending else len(steps) + 1), *steps]


def programs(flaw):
    old_writer = [
        step(lambda w: w._replace(staging="folder") if w.staging == "absent" else w),
        step(lambda w: w._replace(staging="staged") if w.staging == "folder" else w),
        step(lambda w: w._replace(staging="folder", array="old") if w.staging == "staged" else w),
    ]
    new_writer = [*finish(flaw), step(lambda w: w._replace(array="new", written=True))]
    return [finish(flaw), finish(flaw), old_writer, new_writer]


def explore(flaw=None):
    """The harms in any state that can be reached, and the number of states."""
    cast, harms = programs(flaw), set()
    seen = {(World(), (0,) * len(cast))}
    pending = list(seen)
    while pending:
        world, places = pending.pop()
        if world.written and world.array != "new":
            harms.add("the new stage lost its file")
        if not world.pending and world.array == "old":
            harms.add("the old stage left a file")
        for who, (steps, at) in enumerate(zip(cast, places, strict=True)):
            if at < len(steps):
                after, jump = steps[at](world)
                state = after, (*places[:who], at + jump, *places[who + 1 :])
                pending += [] if state in seen else [state]
                seen.add(state)
    return harms, len(seen)


def test_a_dropped_stage_leaves_nothing_and_harms_no_successor():
    harms, states = explore()
    assert harms == set() and states > 1000


@pytest.mark.parametrize("flaw", ["no block of the staging", "no block of the bin", "deleting in place"])
def test_each_weaker_protocol_is_caught(flaw):
    assert "the new stage lost its file" in explore(flaw)[0]
