"""Made `format1/store` and `format2/store`, each with the code of its time: `python make.py store`.

They stand for the stores that users hold, so they are never made again.
"""

import sys

import numpy as np

import prefeat as pf
from prefeat.store.access import keep_table

TEACHER = pf.Stage(
    "teacher",
    per="case",
    records_per_shard=2,
    contract={"model": "tiny", "steps": 2},
    fields={
        "hidden": pf.Field(("case", "step"), {"token": pf.Ragged(50), "width": 8}, "bfloat16"),
        "wave": pf.Field("case", {"sample": pf.Ragged(300_000)}, "uint16"),
        "caption": pf.Field("case", dtype="text"),
    },
)
RAW = pf.Stage(
    "raw",
    per=("case", "step"),
    records_per_shard=3,
    compress=False,
    fields={
        "score": pf.Field(("step", "case"), {"k": 3}, "float32", finite=False),
        "notes": pf.Field(("step", "case"), {"notes_byte": pf.Ragged(32)}, "json"),
    },
)
INPUTS = {"cat": "a cat", "dog": "a dog", "öwl": "an owl", "fox": "a fox"}


def make(path):
    store = pf.create(path, {"case": ["cat", "dog", "öwl"], "step": range(5, 7)})
    with store.writer(TEACHER, inputs=INPUTS) as writer:
        with writer.record(case="cat") as record:
            record.put("hidden", [[1, -2, 0.5, 832, 0, -0.0, 2.0**-133, 2.0**127]], step=5)
            record.put("hidden", np.arange(-80, 80).reshape(20, 8), step=6)
            record.put("wave", np.arange(150_003) % 7 * 1000)
            record.put("caption", "a cat, 猫")
        writer.flush()
        with writer.record(case="dog") as record:
            record.put("hidden", np.zeros((2, 8)), step=5)
            record.skip("hidden", step=6)
            record.put("wave", np.zeros(0, np.uint16))
            record.put("caption", "")
        writer.record(case="öwl").fail("no frames")
    store.append("case", ["fox"])
    with store.writer(RAW) as writer, writer.record(case="fox", step=6) as record:
        record.put("score", [0.25, -np.inf, 3])
        record.put("notes", {"best": [1, None]})
    keep_table(store, "teacher", {"case": list(INPUTS), "prompt": list(INPUTS.values())})


if __name__ == "__main__":
    make(sys.argv[1])
