"""distilgpt2's dense layers at 4 bits and at 50% sparsity: rounded, solved on data, and then trained within the set.

python benchmarks/constrained_gpt.py [SEEDS]

A seed draws the windows to calibrate and train on from the first nine tenths of the text. The test windows are from
the last tenth. Training adapts any model to this text, so the float model is trained for the same steps too,
and both on the default rate.
"""

import copy
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from shared import DATA, save

import pontryagin as pt
from pontryagin.report.text import median_and_range

NAME = "distilbert/distilgpt2"
SETS = {"4 bits": pt.Integer(4), "50% sparse": pt.Sparse(0.5)}
LENGTH, CALIBRATION_WINDOWS, TEST_WINDOWS = 128, 64, 32
STEPS, BATCH = 16, 2


@cache
def original():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME)


@cache
def windows():
    text = (DATA / "text" / "tinyshakespeare.txt").read_text(encoding="utf-8")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    train, test = rows.tensor_split([len(rows) * 9 // 10])
    return train, test[:: len(test) // TEST_WINDOWS][:TEST_WINDOWS]


@torch.no_grad()
def predictions(model):
    return (model.eval()(part).logits[:, :-1].flatten(0, 1).log_softmax(1) for part in windows()[1].split(2))


@cache
def original_predictions():
    return list(predictions(original().requires_grad_(False)))


@torch.no_grad()
def scores(model):
    """The test loss, and the divergence from the original's predictions, which adapting to the text cannot lower."""
    ours = original_predictions() if model is original() else predictions(model)
    parts = [
        [F.nll_loss(new, part[:, 1:].flatten()), F.kl_div(new, old, reduction="batchmean", log_target=True)]
        for new, old, part in zip(ours, original_predictions(), windows()[1].split(2), strict=True)
    ]
    return dict(zip(("loss", "divergence"), torch.tensor(parts).mean(0).tolist(), strict=True))


def next_token_loss(output, tokens):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def trained(model, rows, seed):
    torch.manual_seed(seed)
    optimizer = pt.FastEMSA(model.requires_grad_())
    pt.fit(model, (rows, rows), next_token_loss, optimizer=optimizer, steps=STEPS, batch_size=BATCH, progress=False)
    return model


@torch.no_grad()
def packed(model):
    with tempfile.TemporaryDirectory() as folder:
        pt.save_packed(model, path := Path(folder) / "model.safetensors")
        loaded, tokens = pt.load_packed(copy.deepcopy(original()), path), windows()[1][:1]
        return {"bytes": path.stat().st_size, "same outputs": torch.equal(loaded(tokens).logits, model(tokens).logits)}


def main(seeds):
    results = {}

    def record(name, make, *arguments, **options):
        began = time.process_time()
        model = make(*arguments, **options)
        seconds = time.process_time() - began
        results.setdefault(name, []).append(scores(model))
        print(name, results[name][-1], f"{seconds:.0f} CPU seconds", flush=True)
        return model

    record("float", original)
    for name, weight_set in SETS.items():
        record(f"{name}, rounded", pt.constrain, copy.deepcopy(original()), {"transformer.h": weight_set})
    for seed in range(seeds):
        rows = windows()[0][torch.randperm(len(windows()[0]), generator=torch.Generator().manual_seed(seed))]
        batches, rows = rows[:CALIBRATION_WINDOWS].split(4), rows[CALIBRATION_WINDOWS:]
        for name, weight_set in SETS.items():
            sets = {"transformer.h": weight_set}
            model = record(f"{name}, solved", pt.constrain, copy.deepcopy(original()), sets, data=batches)
            record(f"{name}, solved and trained", trained, model, rows, seed)
            results[f"{name}, solved and trained"][-1] |= packed(model)
        record("float, trained", trained, copy.deepcopy(original()), rows, seed)
    for name, runs in results.items():
        print(name, {key: median_and_range([float(run[key]) for run in runs], ".4g") for key in runs[0]})
    save("constrained-gpt", results)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
