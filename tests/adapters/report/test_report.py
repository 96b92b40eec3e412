import base64
import io
import json
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from distributed import LocalCluster
from matplotlib.image import imread
from stores import noise, write_cells

import prefeat as pf
from prefeat.adapters.report import measure, sample, write_report
from prefeat.adapters.report.grid import possible_grids
from prefeat.cli import main
from prefeat.store.access import keep_table

MARKUP = '<script>alert("x")</script> {{ 7 * 7 }} <img src=x onerror=y>'
STEPS = [r"$\nope{$", "<b>&", "猫\x01"]
CASES = [f"{MARKUP} {number}" for number in range(14)]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.parts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.parts.append(data)

    def images(self, alt):
        found = [tag["src"] for name, tag in self.tags if name == "img" and alt in tag["alt"]]
        return [base64.b64decode(source.partition(",")[2]) for source in found]

    def squares(self):
        return [tag["class"] for name, tag in self.tags if name == "i" and "title" in tag]


def report(store, folder, **options):
    result = write_report(store, folder / "report.html", **options)
    json.dumps(result, allow_nan=False)
    return result["stages"], Page(folder / "report.html")


@pytest.fixture
def no_charts(monkeypatch):
    """For tests of numbers, as drawing takes most of a small report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Twelve records of fourteen, with a loud channel, a loud record and a skipped cell."""
    store = pf.create(tmp_path_factory.mktemp("report") / "s", {"case": CASES, "action": [5], "step": STEPS})
    fields = {
        "hidden": pf.Field(("step", "case", "action"), {"token": 40, "width": 16}, "bfloat16"),
        "ids": pf.Field(("case", "action"), {"seen": pf.Ragged(99)}, "int64"),
        "note": pf.Field(("case", "action"), dtype="text"),
    }
    hidden = noise((3, 12, 40, 16), "f8").cumsum(axis=0)
    hidden[..., 11] *= 20
    hidden[:, 7] *= 4
    hidden = hidden.astype("bfloat16")
    with store.writer(
        pf.Stage("s", per=("case", "action"), fields=fields, contract={MARKUP: MARKUP})
    ) as writer:
        for case in range(12):
            with writer.record(case=CASES[case], action=5) as record:
                record.put("ids", np.arange(case))
                record.put("note", MARKUP)
                for at, step in enumerate(STEPS):
                    if (at, case) == (1, 3):
                        record.skip("hidden", step=step)
                    else:
                        record.put("hidden", hidden[at, case], step=step)
        writer.record(case=CASES[13], action=5).fail(f"reason {MARKUP}")
    keep_table(store, "s", {"case": CASES, "prompt": [f"prompt {case}" for case in CASES]})
    hidden = hidden.astype("f8")
    hidden[1, 3] = np.nan
    return store, hidden


@pytest.fixture(scope="module")
def page(built, tmp_path_factory):
    with matplotlib.rc_context({"text.usetex": True}):  # a user's settings must not reach the labels
        return report(built[0], tmp_path_factory.mktemp("page"))[1]


@pytest.mark.parametrize("block_items", [1, 2000, 1 << 20])
def test_statistics_equal_a_float64_reference(built, tmp_path, monkeypatch, no_charts, block_items):
    store, hidden = built
    for module in (sample, measure):
        monkeypatch.setattr(module, "BLOCK_ITEMS", block_items)
    fields = report(store, tmp_path)[0]["s"]["fields"]
    for name, values in {"hidden": hidden, "ids": np.concatenate(list(map(np.arange, range(12))))}.items():
        statistics = {"mean": np.nanmean, "deviation": np.nanstd, "min": np.nanmin, "max": np.nanmax}
        expected = {key: statistic(values) for key, statistic in statistics.items()}
        assert fields[name]["values"] == pytest.approx(
            {"finite": np.isfinite(values).sum(), "nonfinite": 0, **expected}
        )
    cells = hidden.reshape(3, 12, -1)
    norms = np.linalg.norm(cells, axis=-1)
    cosine = np.nanmean((cells[1:] * cells[:-1]).sum(-1) / norms[1:] / norms[:-1])
    change = np.nanmean(np.linalg.norm(cells[1:] - cells[:-1], axis=-1) / norms[1:])
    assert fields["hidden"]["neighbours"] == {
        "step": pytest.approx({"pairs": 22, "cosine": cosine, "change": change})
    }
    assert fields["hidden"]["unrelated"]["pairs"] == 34
    assert abs(fields["hidden"]["unrelated"]["cosine"]) < 0.15
    assert fields["hidden"]["outsized_channels"] == [11]
    assert [record["key"]["case"] for record in fields["hidden"]["odd_records"]] == [CASES[7]]


def test_norms_by_label_and_channel_over_cells_cut_into_tiles(tmp_path):
    cells = noise((2, 3, 1500, 1024)) * np.array([1, 2, 4], "bfloat16")[:, None, None]
    store = pf.create(tmp_path, {"case": range(2), "chunk": range(3)})
    field = pf.Field(("case", "chunk"), {"token": 1500, "width": 1024}, "bfloat16")
    with store.writer(pf.Stage("s", per=("case", "chunk"), fields={"x": field})) as writer:
        for key in writer.missing():
            with writer.record(**key) as record:
                record.put("x", cells[key["case"], key["chunk"]])
    sizes = {"case": 2, "chunk": 3, **field.axes}
    tally = measure.measure(store, "x", sizes, np.argwhere(store.status()), seed=0, client=None)
    squares = np.square(cells.astype("f4"))
    for found, axes in [
        (tally.by_label["chunk"], (0, 2, 3)),
        (tally.channels, (0, 1, 2)),
        (tally.by_record(6), (2, 3)),
    ]:
        np.testing.assert_allclose(found.rms**2, squares.mean(axes, "f8").ravel())
        np.testing.assert_allclose(found.peak**2, squares.max(axes).ravel())
    assert tally.neighbours["chunk"].pairs.tolist() == [0, 2, 2]
    assert tally.values.bins.sum() == cells.size


def test_the_page_shows_the_map_the_reasons_and_the_sample(page):
    assert page.squares() == ["done"] * 12 + ["missing", "failed"]
    for text in (
        "every done record (12)",
        "0 to 11, median 5.5, limit 99",
        "Norm by step",
        "Similarity along step",
    ):
        assert text in page.text
    assert not page.images("Principal")


def test_text_stays_text_and_nothing_is_loaded(page):
    for text in (f"reason {MARKUP}", f"prompt {CASES[7]}"):
        assert text in page.text
    assert not {name for name, _ in page.tags} & {"script", "iframe", "object", "base"}
    links = [tag[key] for _, tag in page.tags for key in ("src", "href") if key in tag]
    assert links
    assert all(link.startswith(("data:", "#")) for link in links)
    assert "url(" not in page.text
    (chart,) = page.images("Norm by step")
    assert {STEPS[0], STEPS[1], r"猫\x01"} <= set(ElementTree.fromstring(chart).itertext())
    assert not any(b"mathdefault" in chart for chart in page.images(""))


def test_info_needs_no_heavy_library_and_a_notebook_shows_the_same(built, tmp_path):
    store = built[0]
    command = [sys.executable, "-X", "importtime", "-m", "prefeat", "info", store.location]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"numpy", "torch", "dask", "xarray", "pyarrow"} == {"numpy"}
    for text in ("12 done, 1 failed, 1 missing", "seen <=99", store.stages["s"].contract_hash):
        assert text in done.stdout
    (tmp_path / "cell.html").write_text(store._repr_html_(), "utf-8")
    cell = Page(tmp_path / "cell.html")
    assert (cell.tags, cell.text.split()) == ([("pre", {})], done.stdout.split())


def test_a_sample_is_stated_and_follows_its_seed(built, tmp_path, no_charts, monkeypatch):
    first, page = report(built[0], tmp_path, records=4, seed=1)
    assert "random sample of 4 of the 12 done records (seed 1)" in page.text
    assert first == report(built[0], tmp_path, records=4, seed=1)[0]
    assert first != report(built[0], tmp_path, records=4, seed=2)[0]
    monkeypatch.setattr(sample, "DEFAULT_BYTES", built[0].info()["stages"]["s"]["raw_bytes"] // 2 + 1)
    assert report(built[0], tmp_path)[0]["s"]["sampled"] == 6


@pytest.mark.parametrize(
    "cell",
    [
        np.array([np.nan, np.inf, -np.inf], "f2"),
        np.array([np.nan, 1, 3, -np.inf], "bfloat16"),
        np.array([1e308, -1e308, 5e-324]),
        np.geomspace(1e-40, 3e38, 99).astype("f4"),
        np.array([2**64 - 1, 0], "u8"),
        np.zeros(5, "f4"),
        np.zeros(0, "f4"),
        np.array(True),
    ],
    ids=str,
)
def test_odd_values(tmp_path, cell):
    store = write_cells(tmp_path / "s", [cell] * 2, {"width": cell.size} if cell.ndim else {}, finite=False)
    field = report(store, tmp_path)[0]["s"]["fields"]["x"]
    values = cell.astype("f8")
    finite = values[np.isfinite(values)]
    assert (field["values"]["finite"], field["values"]["max"]) == (2 * finite.size, max(finite, default=None))
    assert field["values"]["nonfinite"] == 2 * (cell.size - finite.size)
    assert len(field["odd_records"]) == 2 * (finite.size < cell.size)


def test_a_record_of_zeros_stands_out_and_noise_does_not(tmp_path, no_charts):
    cells = [noise(512, seed=seed) for seed in range(100)]
    cells[42] = np.zeros_like(cells[0])
    field = report(write_cells(tmp_path / "s", cells, {"width": 512}), tmp_path)[0]["s"]["fields"]["x"]
    assert [(record["key"], record["why"]) for record in field["odd_records"]] == [
        ({"case": 42}, "all zeros")
    ]
    assert not field["outsized_channels"]


def test_a_record_of_usual_size_and_other_content_stands_out(tmp_path, no_charts):
    shared = noise(64, "f4")
    cells = [noise((50, 64), "f4", seed) + (-shared if seed == 9 else shared) for seed in range(1, 40)]
    store = write_cells(tmp_path / "s", cells, {"token": 50, "width": 64})
    (record,) = report(store, tmp_path)[0]["s"]["fields"]["x"]["odd_records"]
    assert record["key"] == {"case": 8}
    assert record["why"].startswith("distance from the typical record")


def test_empty_stores_and_a_stage_without_keys(tmp_path, no_charts):
    store = pf.create(tmp_path / "s", {"case": [], "block": [1, 2]})
    assert "no stage yet" in report(store, tmp_path)[1].text
    ragged = {"n": pf.Ragged(9)}
    store.writer(pf.Stage("a", per="case", fields={"x": pf.Field("case", ragged, "int8")})).close()
    fields = {"y": pf.Field("block", ragged, "float32"), "z": pf.Field((), {"m": 3}, "float32")}
    with store.writer(pf.Stage("b", per=(), fields=fields)) as writer, writer.record() as record:
        record.put("y", np.ones(0, "f4"), block=1)
        record.put("y", np.ones(2, "f4"), block=2)
        record.skip("z")
    stages, page = report(store, tmp_path)
    assert "No record is done" in page.text
    assert [field["values"]["finite"] for field in stages["b"]["fields"].values()] == [2, 0]


def test_a_million_records_make_a_small_page_in_little_memory(tmp_path, no_charts):
    store = pf.create(tmp_path / "s", {"case": range(1_000_000)})
    stage = pf.Stage("s", per="case", fields={"x": pf.Field("case", {"n": pf.Ragged(9)}, "float16")})
    with store.writer(stage) as writer:
        for case in range(600):
            with writer.record(case=case) as record:
                record.put("x", noise(case % 9, "f2"))
        writer.record(case=999_999).fail("last")
    tracemalloc.start()
    try:
        stages, page = report(store, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert page.squares() == ["done", "partly", *["missing"] * 1997, "failed"]
    assert stages["s"]["sampled"] == 256
    assert (tmp_path / "report.html").stat().st_size < 500_000


def scene(height, width, seed=0):
    """Patches [height, width, 48] of an object on a ground, and where the object is."""
    rows, columns = np.ogrid[:height, :width]
    inside = (rows >= 1) & (rows < height - 1) & (columns >= 2) & (columns < 5)
    return (noise((2, 48), "f4")[inside.astype(int)] + 0.1 * noise((height, width, 48), "f4", seed)), inside


def tokens(frames, height, width, leading):
    patches = [scene(height, width, frame)[0].reshape(-1, 48) for frame in range(frames)]
    return np.concatenate([noise((leading, 48), "f4") * 50, *patches])


VIT = {"config": {"patch_size": 14}, "preprocessing": {"crop": [84, 126]}, "tokens": "all"}


@pytest.mark.parametrize(
    ("shape", "contract", "stated", "said"),
    [
        ((1, 8, 8, 5), {}, None, "8 × 8 patches after 5 leading tokens, guessed"),  # noqa: RUF001
        ((4, 8, 8, 0), {}, None, "4 frames of 8 × 8 patches, guessed"),  # noqa: RUF001
        ((1, 6, 9, 1), VIT, None, "1 leading token, from the contract's crop"),
        ((2, 6, 9, 0), {"grid": [2, 6, 9]}, None, "from the contract's grid"),
        ((2, 6, 9, 3), {}, (2, 6, 9), "3 leading tokens, as given"),
    ],
)
def test_the_picture_shows_the_object(tmp_path, no_charts, shape, contract, stated, said):
    cell = tokens(*shape)
    store = write_cells(tmp_path / "s", [cell], {"token": len(cell), "width": 48}, contract=contract)
    page = report(store, tmp_path, grids=stated and {"x": stated})[1]
    assert said in page.text
    pictures = page.images("Principal")
    assert len(pictures) == shape[0]
    np.testing.assert_array_equal(imread(io.BytesIO(pictures[-1]))[..., 0] > 0.5, scene(*shape[1:3])[1])


def test_pictures_span_the_store_and_show_each_record_on_its_own(tmp_path, no_charts):
    cells = [tokens(2, 6, 9, 0) + 5 * noise(48, "f4", 10 + case) for case in range(10)]
    store = write_cells(tmp_path / "s", cells, {"token": 108, "width": 48}, contract={"grid": [2, 6, 9]})
    page = report(store, tmp_path)[1]
    assert "case 0 case 3 case 6 case 9" in page.text
    pictures = [imread(io.BytesIO(picture))[..., 0] > 0.5 for picture in page.images("Principal")]
    np.testing.assert_array_equal(pictures, [scene(6, 9)[1]] * 8)


def test_named_axes_give_the_picture(tmp_path, no_charts):
    patches, inside = scene(6, 9)
    latent = np.stack([patches, patches]).transpose(3, 0, 1, 2)
    store = write_cells(tmp_path / "s", [latent], {"channel": 48, "frame": 2, "height": 6, "width": 9})
    page = report(store, tmp_path)[1]
    assert "from the axes height and width" in page.text
    np.testing.assert_array_equal(imread(io.BytesIO(page.images("Principal")[1]))[..., 0] > 0.5, inside)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("count", [16, 64, 257])
def test_a_sequence_of_square_length_is_no_picture(tmp_path, no_charts, smooth, count):
    cells = [noise((count, 48), "f4", seed) for seed in range(3)]
    cells = [cell.cumsum(axis=0) for cell in cells] if smooth else cells
    page = report(write_cells(tmp_path / "s", cells, {"token": count, "width": 48}), tmp_path)[1]
    assert not page.images("Principal")


@pytest.mark.parametrize("contract", [VIT | {"tokens": {"evenly_spaced": 1024}}, {"tokenizer": {}}])
def test_spaced_tokens_and_texts_are_no_grid(contract):
    field = pf.Field("case", {"token": 1024, "width": 48}, "float32")
    assert possible_grids(field, pf.Stage("s", per="case", fields={"x": field}))
    assert not possible_grids(field, pf.Stage("s", per="case", fields={"x": field}, contract=contract))


def test_the_command_on_a_cluster_gives_what_threads_do(built, tmp_path, no_charts, capsys):
    expected = report(built[0], tmp_path)[0]["s"]["fields"]["hidden"]
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **loopback) as cluster:
        options = [
            "-o",
            str(tmp_path / "far.html"),
            "--all",
            "--json",
            "--scheduler",
            cluster.scheduler_address,
        ]
        assert main(["report", built[0].location, *options]) == 0
    assert json.loads(capsys.readouterr().out)["stages"]["s"]["fields"]["hidden"] == expected
    assert Page(tmp_path / "far.html").squares()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--records", "0"], "at least 1"),
        (["--seed", "-1"], "at least 0"),
        (["--grid", "hidden=7x7"], "at most its 40 tokens"),
        (["--grid", "ids=2x2"], "needs a float field"),
        (["--grid", "nope=2x2"], "no field 'nope'"),
        (["-o", "absent/report.html"], "a folder that exists"),
        (["-o", "s/zarr.json"], "inside the store"),
    ],
)
def test_bad_options_are_refused(built, monkeypatch, capsys, options, message):
    monkeypatch.chdir(f"{built[0].location}/..")
    assert main(["report", "s", *options]) == 1
    assert message in capsys.readouterr().err


def test_the_page_may_go_to_the_home_folder_and_a_failed_write_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    store = pf.create(tmp_path / "empty", {})
    assert write_report(store, "~/page.html")["report"] == str(tmp_path / "page.html")
    assert "no stage yet" in (tmp_path / "page.html").read_text()
    (tmp_path / "link.html").symlink_to(tmp_path / "absent" / "page.html")
    with pytest.raises(pf.StorageError, match=r"cannot write .*link\.html"):
        write_report(store, "~/link.html")
