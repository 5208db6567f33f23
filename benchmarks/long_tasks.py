"""The long benchmark's problems, built from PyTorch's own layers and from pretrained models."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from held_out_jobs import runge_kutta
from shared import DATA, FASHION
from tasks import classification
from torch import nn

from pontryagin.comparison.contest import Contest
from pontryagin.data.images import read_idx_images

SHAKESPEARE = DATA / "text" / "tinyshakespeare.txt"


class LongTask(NamedTuple):
    contest: Callable[[], Contest]
    steps: int  # AdamW's. Every other method gets the steps that take as long.
    screening_steps: int  # Of the shorter runs that choose AdamW's weight decay and the best of the other peers
    first_rate: float  # Where the search for AdamW's rate starts
    pretrained: bool = False


def in_order(x, y, scored):
    """Training, validation and test pairs, the last two of `scored` rows each."""
    return list(zip(*(part.split([len(x) - 2 * scored, scored, scored]) for part in (x, y)), strict=True))


def next_token(model, tokens, length, batch_size, scored):
    windows = tokens.unfold(0, length + 1, length)
    train, val, test = in_order(windows[:, :-1], windows[:, 1:], scored)
    return Contest(model, train, "cross_entropy", val, test, batch_size=batch_size)


def relative_error(output, target):
    return F.mse_loss(output, target).sqrt() / target.std()


def regression(model, x, y, batch_size, scored):
    train, val, test = in_order(x / x.std(), y / y.std(), scored)
    return Contest(model, train, "mse", val, test, relative_error, batch_size)


class Transformer(nn.Module):
    def __init__(self, characters, length, width=128, depth=5):
        super().__init__()
        self.characters, self.places = nn.Embedding(characters, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, characters, bias=False)
        self.head.weight = self.characters.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))
        for table in (self.characters, self.places):
            nn.init.normal_(table.weight, std=width**-0.5)

    def forward(self, tokens):
        x = self.characters(tokens) + self.places.weight
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


def transformer():
    alphabet, text = np.unique(np.fromfile(SHAKESPEARE, np.uint8), return_inverse=True)
    return next_token(partial(Transformer, len(alphabet), 64), torch.tensor(text), 64, 8, 200)


def fashion(model, batch_size, rows=60_000, scored=5000):
    train, test = (read_idx_images(FASHION / f"{part}-images-idx3-ubyte.gz") for part in ("train", "t10k"))
    x = np.concatenate([train.pixels[:rows], test.pixels[:scored]]).astype(np.float32)
    y = np.concatenate([train.labels[:rows], test.labels[:scored]]).astype(int)
    return classification(model, x, y, np.arange(rows, len(x)), batch_size, scored)


def convolutional():
    blocks = [
        (nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU())
        for inputs, outputs in ((1, 32), (32, 64), (64, 128))
    ]
    head = nn.Flatten(), nn.Linear(1152, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*(layer for block in blocks for layer in block), *head).to(memory_format=torch.channels_last)


def dense(width=1024):
    hidden = [part for inputs in (784, width, width) for part in (nn.Linear(inputs, width), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


class Forecaster(nn.Module):
    def __init__(self, sites, horizon, width=128):
        super().__init__()
        self.lstm, self.head = nn.LSTM(sites, width, 2, batch_first=True), nn.Linear(width, sites * horizon)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def forecaster():
    """From 24 noisy readings of every second site of Lorenz's 1996 model, the next 4."""
    generator = torch.Generator().manual_seed(0)

    def field(x):
        return (x.roll(-1, 1) - x.roll(2, 1)) * x.roll(1, 1) - x + 8

    paths = runge_kutta(field, 4 * torch.randn(600, 8, generator=generator), 0.05, 500)[:, 100::2, ::2] - 2.3
    windows = paths.unfold(1, 28, 4).flatten(0, 1).mT
    past = windows[:, :24] + 0.05 * torch.randn(windows[:, :24].shape, generator=generator)
    return regression(partial(Forecaster, 4, 4), past, windows[:, 24:].flatten(1), 64, 2000)


class FourierLayer(nn.Module):
    """As in Li and others (2021), with one weight for the positive frequencies and one for the negative.

    They are stored as pairs of reals, since SOAP and fused AdamW take no complex parameters.
    """

    def __init__(self, width, modes):
        super().__init__()
        self.low, self.high = (nn.Parameter(torch.rand(width, width, modes, modes, 2) / width**2) for _ in range(2))
        self.local = nn.Conv2d(width, width, 1)

    def forward(self, x):
        spectrum, modes = torch.fft.rfft2(x), self.low.shape[2]
        mixed = torch.zeros_like(spectrum)
        for rows, weight in ((slice(modes), self.low), (slice(-modes, None), self.high)):
            kept = ..., rows, slice(modes)
            mixed[kept] = torch.einsum("bixy,ioxy->boxy", spectrum[kept], torch.view_as_complex(weight))
        return F.gelu(torch.fft.irfft2(mixed, x.shape[-2:]) + self.local(x))


def fourier_operator(size=16, width=20):
    """The vorticity of a periodic, viscous flow in two dimensions, a while after its start."""
    x, y = torch.fft.fftfreq(size, 1 / size)[:, None], torch.fft.rfftfreq(size, 1 / size)
    squares = x**2 + y**2

    def slopes(spectrum):
        return torch.fft.irfft2(1j * x * spectrum), torch.fft.irfft2(1j * y * spectrum)

    def field(vorticity):
        spectrum = torch.fft.rfft2(vorticity)
        (stream_x, stream_y), (along_x, along_y) = slopes(spectrum / squares.clamp_min(1)), slopes(spectrum)
        carried = torch.fft.rfft2(stream_x * along_y - stream_y * along_x) * (squares < (size / 3) ** 2)
        return torch.fft.irfft2(carried - 0.03 * squares * spectrum)

    noise = torch.randn(3000, size, size, generator=torch.Generator().manual_seed(0))
    start = torch.fft.irfft2(torch.fft.rfft2(noise) * (squares > 0) / (1 + squares / 4) ** 1.5)
    start /= start.std()
    end = runge_kutta(field, start, 0.25, 8)[:, -1]

    def model():
        layers = [FourierLayer(width, 6) for _ in range(3)]
        return nn.Sequential(nn.Conv2d(1, width, 1), *layers, nn.Conv2d(width, 64, 1), nn.GELU(), nn.Conv2d(64, 1, 1))

    return regression(model, start[:, None], end[:, None], 16, 200)


def distilgpt2(adapted):
    import peft
    import transformers

    name = "distilbert/distilgpt2"
    text = transformers.AutoTokenizer.from_pretrained(name)(SHAKESPEARE.read_text("utf-8"), verbose=False)

    def model():
        base = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True)
        return peft.get_peft_model(base, lora) if adapted else base

    return next_token(model, torch.tensor(text["input_ids"]), 64, 4, 16)


class Grey(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, x):
        return self.classifier(x.expand(-1, 3, -1, -1)).logits


def resnet_50():
    from transformers import AutoModelForImageClassification as Classifier

    return Grey(Classifier.from_pretrained("microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True))


LONG_TASKS = {
    "transformer": LongTask(transformer, 1280, 480, 0.003),
    "convolutional": LongTask(partial(fashion, convolutional, 128), 1400, 500, 0.01),
    "dense": LongTask(partial(fashion, dense, 64), 4000, 1500, 0.001),
    "forecaster": LongTask(forecaster, 4600, 800, 0.01),
    "Fourier operator": LongTask(fourier_operator, 5000, 1000, 0.01),
    "distilgpt2": LongTask(partial(distilgpt2, False), 40, 16, 0.0003, pretrained=True),
    "distilgpt2 LoRA": LongTask(partial(distilgpt2, True), 60, 24, 0.003, pretrained=True),
    "ResNet-50": LongTask(partial(fashion, resnet_50, 64, 10_000, 1000), 140, 48, 0.003, pretrained=True),
}
