"""Random examples of decisions, and their batch built by plain loops, as it is by hand."""

import math

import torch

TYPE_IDS = {"choice": 2, "flag": 0, "score": 7}


def make_decision(random, number, prompt, rows):
    starts = [random.randrange(prompt) for _ in range(random.randint(2, 8))]
    weights = [random.random() for _ in starts]
    return {
        "qid": f"q{number}",
        "type": random.choice(list(TYPE_IDS)),
        "slot": random.randrange(prompt, rows),
        "spans": [[start, min(prompt, start + random.randint(1, 24))] for start in starts],
        "alias": [random.randrange(50_000) for _ in starts],
        "prior": [-math.inf if random.random() < 0.1 else -5 * random.random() for _ in starts],
        "gold": None if random.random() < 0.3 else [weight / sum(weights) for weight in weights],
    }


def make_example(random, name, most_rows):
    rows = random.randint(max(2, most_rows // 8), most_rows)
    canvas = random.randint(1, max(1, rows // 4))
    decisions = [make_decision(random, at, rows - canvas, rows) for at in range(random.randint(0, 8))]
    return {
        "id": name,
        "source": "made up",
        "n_prompt": rows - canvas,
        "n_canvas": canvas,
        "decisions": decisions,
    }


def loop_collate(items):
    longest = max(len(feats) for _, feats in items)
    padded = torch.zeros(len(items), longest, items[0][1].shape[1], dtype=torch.float16)
    for b, (_, feats) in enumerate(items):
        padded[b, : len(feats)] = feats
    return loop_tables([example for example, _ in items], padded)


def loop_tables(examples, padded):
    """All of a batch, from features that are padded already."""
    longest = padded.shape[1]
    mask = torch.zeros(len(examples), longest, dtype=torch.bool)
    seg = torch.zeros(len(examples), longest, dtype=torch.int64)
    decisions, counts, dec_b, dec_slot, dec_type, dec_has_gold = [], [], [], [], [], []
    opt_dec, opt_pos, opt_prior, opt_gold, span_len, span_rows, span_opt = [], [], [], [], [], [], []
    for b, example in enumerate(examples):
        rows = example["n_prompt"] + example["n_canvas"]
        mask[b, :rows] = True
        seg[b, example["n_prompt"] : rows] = 1
        for decision in example["decisions"]:
            gold = decision["gold"]
            for place, (start, end) in enumerate(decision["spans"]):
                span_rows.extend(range(b * longest + start, b * longest + end))
                span_opt.extend([len(opt_dec)] * (end - start))
                span_len.append(end - start)
                opt_dec.append(len(decisions))
                opt_pos.append(place)
                opt_prior.append(decision["prior"][place])
                opt_gold.append(0.0 if gold is None else gold[place])
            dec_b.append(b)
            dec_slot.append(decision["slot"])
            dec_type.append(TYPE_IDS[decision["type"]])
            dec_has_gold.append(gold is not None)
            counts.append(len(decision["spans"]))
            decisions.append(
                {
                    "b": b,
                    "slot": decision["slot"],
                    "type_id": dec_type[-1],
                    "qid": decision["qid"],
                    "type": decision["type"],
                    "spans": torch.tensor(decision["spans"], dtype=torch.int64),
                    "prior": torch.tensor(decision["prior"], dtype=torch.float32),
                    "gold": None if gold is None else torch.tensor(gold, dtype=torch.float32),
                }
            )
    return {
        "feats": padded,
        "mask": mask,
        "seg": seg,
        "decisions": decisions,
        "dec_b": torch.tensor(dec_b, dtype=torch.int64),
        "dec_slot": torch.tensor(dec_slot, dtype=torch.int64),
        "dec_type": torch.tensor(dec_type, dtype=torch.int64),
        "dec_has_gold": torch.tensor(dec_has_gold, dtype=torch.bool),
        "opt_dec": torch.tensor(opt_dec, dtype=torch.int64),
        "opt_pos": torch.tensor(opt_pos, dtype=torch.int64),
        "opt_prior": torch.tensor(opt_prior, dtype=torch.float32),
        "opt_gold": torch.tensor(opt_gold, dtype=torch.float32),
        "span_len": torch.tensor(span_len, dtype=torch.float32),
        "span_rows": torch.tensor(span_rows, dtype=torch.int64),
        "span_opt": torch.tensor(span_opt, dtype=torch.int64),
        "counts": counts,
        "n_gold": sum(dec_has_gold),
    }
