"""Records that are written together are those that one by one would give."""

import numpy as np
import pytest
from stores import noise, same_bits

import prefeat as pf
from prefeat.store import put_records, stored_stage
from prefeat.store.schema import Binding

FIELDS = {
    "x": pf.Field(("block", "case", "view"), {"width": 300}, "bfloat16"),
    "rounded": pf.Field(("view", "case"), {"n": 3}, "float32", keep_bits=3),
    "count": pf.Field(("case", "view", "block"), {}, "int64"),
}
STAGE = pf.Stage("s", per=("case", "view"), fields=FIELDS, records_per_shard=4)
VALUES = {"x": noise((3, 2, 300)), "rounded": noise((3, 3), "float32"), "count": np.arange(6).reshape(3, 2)}
RECORDS, BINDINGS = [(7, 1), (4, 1), (6, 1)], [Binding(bytes([n] * 16)) for n in (1, 2, 3)]


def new_store(path):
    return pf.create(path, {"case": range(8), "view": range(2), "block": [3, 9]})


def put_one(writer, row, values=VALUES):
    with writer.record(case=RECORDS[row][0], view=1) as record:
        record.put("rounded", values["rounded"][row])
        for place, block in enumerate([3, 9]):
            record.put("x", values["x"][row, place], block=block)
            record.put("count", values["count"][row, place], block=block)


def test_records_equal_those_put_one_by_one(tmp_path):
    together, singly = new_store(tmp_path / "a"), new_store(tmp_path / "b")
    with together.writer(STAGE) as writer:
        put_records(writer, RECORDS, BINDINGS, VALUES)
    with singly.writer(STAGE) as writer:
        for row in range(3):
            put_one(writer, row)
    for name in FIELDS:
        assert same_bits(together[name].at().numpy(fill=0), singly[name].at().numpy(fill=0))
    assert together.done() == singly.done() and pf.verify(together, partial=True).ok
    assert together.info()["stages"]["s"]["raw_bytes"] == singly.info()["stages"]["s"]["raw_bytes"]
    assert list(stored_stage(together).bindings(RECORDS)) == BINDINGS


def test_a_record_that_is_done_stands(tmp_path):
    store = new_store(tmp_path)
    with store.writer(STAGE) as writer:
        put_one(writer, 1, VALUES | {"count": -VALUES["count"]})
        writer.flush()
        put_records(writer, RECORDS, [Binding()] * 3, VALUES)
    assert store["count"].at(case=[7, 4, 6], view=1).numpy().tolist() == [[0, 1], [-2, -3], [4, 5]]


@pytest.mark.parametrize(
    "wrong",
    [
        {"rounded": VALUES["rounded"] * np.float32([1, 1, np.inf])},
        {"count": np.ones((3, 2))},
        {"x": noise((3, 2, 299))},
    ],
)
def test_wrong_values_store_nothing(tmp_path, wrong):
    store = new_store(tmp_path)
    with store.writer(STAGE) as writer, pytest.raises(pf.RefusedError):
        put_records(writer, RECORDS, BINDINGS, VALUES | wrong)
    assert store.done() == []
