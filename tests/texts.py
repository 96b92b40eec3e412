"""A store of texts' features with an input table, for the tests of Datasets and loaders."""

import numpy as np
from stores import noise

import prefeat as pf
from prefeat.store import keep_table

NAMES = ["pear", "apple", "fig"]


def length(case):
    return case * 37 % 300


def hidden(case, block):
    return noise((length(case), 8), seed=10 * case + block)


def ids(case):
    """They name the record and the token."""
    return 1000 * case + np.arange(length(case), dtype=np.int32)


def pooled(case):
    return noise(4, "float32", case)


def write_texts(path, cases, *, unbuilt=(), names=NAMES, **options):
    """Adds `cases` to the store at `path`."""
    store = pf.create(path, {"case": [], "block": [3, 7]})
    store.append("case", cases)
    fields = {
        "hidden": pf.Field(("case", "block"), {"token": pf.Ragged(300), "width": 8}, "bfloat16"),
        "ids": pf.Field("case", {"token": pf.Ragged(300)}, "int32"),
        "pooled": pf.Field("case", {"channel": 4}, "float32"),
        "note": pf.Field("case", dtype="text"),
    }
    stage = pf.Stage("texts", per="case", fields=fields, records_per_shard=8, **options)
    with store.writer(stage) as writer:
        for case in (case for case in cases if case not in unbuilt):
            with writer.record(case=case) as record:
                record.put("ids", ids(case))
                record.put("pooled", pooled(case))
                record.put("note", f"note {case}")
                for block in (3, 7):
                    record.put("hidden", hidden(case, block), block=block)
    columns = {
        "case": list(cases),
        "label": [names[case % len(names)] for case in cases],
        "score": [case / 4 for case in cases],
        "video": [f"v{case // 4}" for case in cases],
        "marks": [list(range(1, 1 + case % 4)) for case in cases],
        "rating": [None if case == 5 else case for case in cases],
    }
    keep_table(store, "texts", columns)
    return store
