"""Writing and reading rollouts through the public API, at a real world model's width and maximum."""

import torch

import prefeat as pf

TOKENS = 3


def test_rollouts_go_from_two_ranks_into_batches(tmp_path):
    path, written = tmp_path / "targets.zarr", {}
    for rank in range(2):
        labels = {
            "case": ["cat", "dog"],
            "action": range(4),
            "chunk": range(8),
            "step": range(4),
            "block": [0, 17],
        }
        store = pf.create(path, labels)
        steps, blocks = ("case", "action", "chunk", "step"), ("case", "action", "chunk", "block")
        fields = {
            "hidden": pf.Field(steps, {"token": TOKENS, "width": 2048}, "bfloat16"),
            "timestep": pf.Field(steps, {"frame": 4}, "float32"),
            "context": pf.Field(blocks, {"seen": pf.Ragged(31200), "width": 2048}, "bfloat16"),
        }
        stage = pf.Stage(
            "rollout", per=("case", "action"), contract={"model": "m", "steps": 4}, fields=fields
        )
        with store.writer(stage) as writer:
            for key in writer.missing(part=(rank, 2)):
                with writer.record(**key) as record:
                    for chunk in range(8):
                        hidden = torch.randn(4, TOKENS, 2048).bfloat16()
                        context = torch.randn(chunk * (1 + key["action"]), 2048).bfloat16()
                        written[*key.values(), chunk] = hidden, context
                        for step in range(4):
                            record.put("hidden", hidden[step], chunk=chunk, step=step)
                            record.put("timestep", torch.full((4,), 1000.0), chunk=chunk, step=step)
                        record.put("context", -context, chunk=chunk, block=0)
                        record.put("context", context, chunk=chunk, block=17)

    store = pf.open(path, expect={"rollout": {"steps": 4}})
    view = store["hidden"].at(case="cat", action=0, chunk=range(3), step=2)
    assert view.shape == (3, TOKENS, 2048)
    assert torch.equal(view.torch(), torch.stack([written["cat", 0, chunk][0][2] for chunk in range(3)]))

    def sample(store, case, action, chunk):
        return {
            "target": store["hidden"].at(case=case, action=action, chunk=chunk, step=3),
            "context": store["context"].at(case=case, action=action, chunk=chunk, block=17),
            "key": (case, action, chunk),
        }

    data = pf.Dataset(store, sample, store.keys(case=..., action=..., chunk=range(1, 8)))
    seen = []
    for batch in pf.Loader(data, pf.Sampler(data, batch_size=2, group_by=("chunk",), seed=0)):
        assert len({chunk for *_, chunk in batch["key"]}) == 1
        for row, key in enumerate(batch["key"]):
            assert torch.equal(batch["target"][row], written[key][0][3])
            assert torch.equal(batch["context"][row][batch["context_mask"][row]], written[key][1])
        seen += batch["key"]
    assert sorted(seen) == sorted(key for key in written if key[2])
