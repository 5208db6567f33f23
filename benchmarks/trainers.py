"""The trainer examples beside AdamW. Both rates are tuned on validation data, since fine-tuning needs its own.

python benchmarks/trainers.py [lightning] [resnet] [gpt]
"""

import sys
import tempfile
import time
from functools import cache

import torch
import transformers
from shared import DATA, FASHION, ROOT, save

import pontryagin as pt
from pontryagin.comparison.tuning import tune_rate
from pontryagin.report.text import median_and_range
from pontryagin.training.methods import make_optimizer

sys.path.insert(0, str(ROOT / "examples"))
import fine_tune_resnet
import with_lightning
import with_transformers


def lightning(method, lr, seed):
    began = time.perf_counter()
    model = with_lightning.train(lambda module: make_optimizer(method, module, lr), seed)
    seconds = time.perf_counter() - began
    errors = [(model(x) - y).square().mean().sqrt().item() for x, y in (with_lightning.sample(1000, n) for n in (1, 2))]
    return *errors, seconds


def resnet(method, lr, seed):
    torch.manual_seed(seed)
    model, train = fine_tune_resnet.pretrained(), fine_tune_resnet.load(FASHION, "train", slice(2000))
    optimizer = make_optimizer(method, model, lr)
    run = pt.fit(model, train, "cross_entropy", optimizer=optimizer, epochs=1, batch_size=64, seed=seed, progress=False)
    scored = (
        fine_tune_resnet.load(FASHION, "train", slice(-300, None)),
        fine_tune_resnet.load(FASHION, "t10k", slice(500)),
    )
    with torch.no_grad():
        return *(fine_tune_resnet.error_rate(model(x), y).item() for x, y in scored), run.seconds


windows = cache(with_transformers.windows)


def gpt(method, lr, seed):
    rows = windows(DATA / "text" / "tinyshakespeare.txt")
    model = transformers.AutoModelForCausalLM.from_pretrained(with_transformers.NAME)
    with tempfile.TemporaryDirectory() as folder:
        options = {"steps": 10, "seed": seed, "save_strategy": "no", "disable_tqdm": True}
        trainer = with_transformers.trainer_for(
            model, make_optimizer(method, model, lr), rows[:-512], folder, **options
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
        return *(trainer.evaluate(part)["eval_loss"] for part in (rows[-512:-256:32], rows[-256::32])), seconds


FIRST_RATES = {lightning: (0.03, 0.03), resnet: (0.01, 0.003), gpt: (0.003, 0.0003)}

if __name__ == "__main__":
    for example, rates in FIRST_RATES.items():
        if sys.argv[1:] and example.__name__ not in sys.argv[1:]:
            continue
        run, results = cache(example), {}
        for method, start in zip(("fast-emsa", "adamw"), rates, strict=True):
            tuning = tune_rate(lambda lr, run=run, method=method: run(method, lr, 0)[0], start, trials=3, most=6)
            _, errors, seconds = zip(*(run(method, tuning.best, seed) for seed in range(3)), strict=True)
            results[method] = {"grid": tuning.scores, "lr": tuning.best, "test": errors, "seconds": seconds}
            print(
                example.__name__,
                method,
                tuning.scores,
                median_and_range(errors),
                median_and_range(seconds),
                "s",
                flush=True,
            )
        save(f"trainers-{example.__name__}", results)
