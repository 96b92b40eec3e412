import numpy as np
import pytest
from stores import noise, write_cells
from texts import hidden, write_texts

import prefeat as pf


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("channels"), range(40), unbuilt=[11])


def assert_of(found, rows, axis=0):
    np.testing.assert_allclose(found.mean, rows.mean(axis, dtype="f8"), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(found.std, rows.astype("f8").std(axis), rtol=1e-6)


def test_real_tokens_count_and_each_kept_label_has_its_own_figures(store):
    cases = [case for case in range(40) if case != 11]
    rows = np.stack([np.concatenate([hidden(case, block) for case in cases]) for block in (3, 7)], axis=1)
    assert_of(found := pf.statistics(store, "hidden"), rows.astype("f4"))
    assert (found.mean.dtype, found.count.tolist()) == (np.float32, [len(rows)] * 2)
    found = pf.statistics(
        store, store["hidden"].at(block=7, token=slice(1, None)), keys=store.keys(case=[0, 4, 9])
    )
    assert_of(found, np.concatenate([hidden(case, 7)[1:] for case in (4, 9)]).astype("f4"))


def test_a_sample_is_of_whole_records_by_the_seed(store):
    counts = [pf.statistics(store, "pooled", records=5, seed=seed) for seed in (0, 0, 1)]
    assert [found.count for found in counts] == [5, 5, 5]
    assert counts[0].mean.tolist() == counts[1].mean.tolist() != counts[2].mean.tolist()


def test_channels_before_two_ragged_axes_and_far_from_zero(tmp_path):
    cells = [1e4 + noise((4, *shape), "float32", seed) for seed, shape in enumerate([(3, 9), (8, 2), (1, 1)])]
    store = write_cells(tmp_path, cells, {"channel": 4, "height": pf.Ragged(9), "width": pf.Ragged(9)})
    rows = np.concatenate([cell.reshape(4, -1) for cell in cells], axis=1)
    assert_of(pf.statistics(store, "x"), rows, 1)
    assert_of(pf.statistics(store, "x", axis=()), rows, None)


def test_what_has_no_statistics_is_named(store):
    with pytest.raises(pf.UsageError, match="holds text"):
        pf.statistics(store, "note")
    with pytest.raises(pf.LabelError, match=r"\['width'\], not \['token'\]"):
        pf.statistics(store, "hidden", axis="token")
    with pytest.raises(pf.MissingError, match="case=11"):
        pf.statistics(store, "hidden", keys=[{"case": 11}])
