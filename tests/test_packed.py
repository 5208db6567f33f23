"""Packed weights: their size, their format, and files that must be refused."""

import copy
import json
import math
import zlib

import pytest
import safetensors.torch
import torch
from problems import FourBit, Wired, assert_same, mlp
from torch import nn

import pontryagin as pt

HEADER = 900


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize("shape", [(500, 1000), (37, 3), (1, 11)])
@pytest.mark.parametrize(
    ("weight_set", "bits"),
    [
        (pt.Binary(), 1),
        (pt.Ternary(), 2),
        (pt.Ternary(0.9), 0.7),
        (pt.Integer(3), 3),
        (pt.Integer(8), 8.02),
        (FourBit(), 4),
        (pt.Sparse(0.9), 3.8),
        (pt.Box(0, math.inf), 17.2),
    ],
    ids=repr,
)
def test_size_and_round_trip(weight_set, bits, shape, path):
    model, x = pt.constrain(nn.Linear(*shape), {"*": weight_set}), torch.randn(5, shape[0])
    pt.save_packed(model, path)
    assert path.stat().st_size <= bits * model.weight.numel() / 8 + 8 * shape[1] + HEADER
    for twin in (nn.Linear(*shape), pt.constrain(nn.Linear(*shape), {"*": weight_set})):
        assert torch.equal(pt.load_packed(twin, path)(x), model(x))
    assert all(map(torch.equal, twin.state_dict().values(), model.state_dict().values()))


@pytest.mark.parametrize("weight_set", [pt.Ternary(0.5), pt.Integer(5), pt.Box(-math.inf, 0.1)], ids=repr)
def test_a_plain_model_takes_the_saved_sets(weight_set, path):
    pt.save_packed(pt.constrain(mlp(), {"2": weight_set}), path)
    assert str(weight_set) in str(pt.FastEMSA(pt.load_packed(mlp(seed=1), path)).plan())


def test_tied_weights_buffers_and_transposed_layers(path):
    Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

    def network():
        parts = {"embed": nn.Embedding(9, 6), "dense": Conv1D(6, 11), "norm": nn.BatchNorm1d(6)}
        model = Wired(None, head=nn.Linear(6, 9), conv=nn.Conv1d(4, 6, 3, groups=2), **parts)
        model.head.weight = model.embed.weight
        model.norm(torch.randn(4, 6))
        return model

    pt.save_packed(model := pt.constrain(network(), {"*": pt.Binary()}), path)
    assert all(len(column.abs().unique()) == 1 for column in model.dense.weight.T)
    torch.testing.assert_close(pt.load_packed(network(), path).state_dict(), model.state_dict(), rtol=0, atol=0)


def written_by_hand(path, version=1, weight_set=("Ternary", "0.5"), **changes):
    """Format 1 as the manual describes it. Later releases must go on reading this."""
    tensors = {
        "bias": torch.tensor([1.0, 2.0]),
        "weight:mask": torch.tensor(list(zlib.compress(bytes([0b00100101, 0b10]))), dtype=torch.uint8),
        "weight:levels": torch.tensor([-1.0, 1.0]),
        "weight:planes": torch.tensor([[0b0110]], dtype=torch.uint8),
        "weight:scale": torch.tensor([0.5, 3.0]),
    } | changes
    packed = {"weight": {"shape": [2, 5], "set": weight_set}}
    described = json.dumps([[[name, str(t.dtype), list(t.shape)] for name, t in sorted(tensors.items())], packed])
    checksum = zlib.crc32(described.encode() + b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors)))
    header = {"version": version, "crc32": f"{checksum:08x}", "packed": packed}
    safetensors.torch.save_file(tensors, path, {"pontryagin-packed": json.dumps(header)})
    return path


def test_format_1(path):
    model = pt.load_packed(nn.Linear(5, 2), written_by_hand(path))
    assert model.weight.tolist() == [[-0.5, 0, 0.5, 0, 0], [3, 0, 0, 0, -3]] and model.bias.tolist() == [1, 2]


def test_format_2_is_written_only_for_integers(path):
    levels = {"weight:levels": torch.tensor([-4.0, 3.0])}
    model = pt.load_packed(nn.Linear(5, 2), written_by_hand(path, 2, ("Integer", "3.0"), **levels))
    assert model.weight.tolist() == [[-2, 0, 1.5, 0, 0], [9, 0, 0, 0, -12]]
    for version in (2, 1):
        pt.save_packed(model, path)
        with safetensors.safe_open(path, "pt") as file:
            assert json.loads(file.metadata()["pontryagin-packed"])["version"] == version
        pt.constrain(model, {"*": pt.Binary()})


def assert_refused(model, path, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        pt.load_packed(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_newer_and_inconsistent_files(path):
    assert_refused(nn.Linear(5, 2), written_by_hand(path, version=4), "Upgrade")
    for part in ("mask", "levels", "planes", "scale"):
        changes = {f"weight:{part}": torch.zeros(1 if part == "levels" else 3, dtype=torch.uint8)}
        assert_refused(nn.Linear(5, 2), written_by_hand(path, **changes), "damaged")


def test_plain_files_wrapped_models_and_other_precisions(path):
    safetensors.torch.save_file(mlp().state_dict(), path)
    assert_same(pt.load_packed(mlp(seed=1), path), mlp(), 0)
    sets = {"2": FourBit(), "4": pt.Box(torch.tensor(-0.1), 0.1)}
    pt.save_packed(torch.compile(model := pt.constrain(mlp(), sets), backend="eager"), path)
    assert_same(pt.load_packed(mlp(seed=1), path), model, 0)
    wider = pt.load_packed(pt.constrain(mlp(seed=1).double(), sets), path)
    pt.save_packed(wider, path)
    assert_same(wider, model.double())


def test_cut_off_and_corrupted_files(path):
    pt.save_packed(pt.constrain(mlp(), {"2": pt.Binary(), "4": pt.Sparse(0.8)}), path)
    whole = path.read_bytes()
    for length in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused(mlp(seed=1), path, "cut off")
    flipped = whole[:-20] + bytes([whole[-20] ^ 1]) + whole[-19:]
    for content in (flipped, whole.replace(b"F32", b"I32", 1), whole.replace(b"0.8", b"0.1", 1)):
        path.write_bytes(content)
        assert_refused(mlp(seed=1), path, "checksum")


@pytest.mark.parametrize(
    "other",
    [
        lambda: mlp(outputs=2, seed=1),
        lambda: mlp(seed=1)[:-1],
        lambda: mlp(seed=1).append(nn.Linear(1, 1)),
        lambda: pt.constrain(mlp(seed=1), {"2": pt.Binary()}),
        lambda: pt.constrain(mlp(seed=1), {"2": pt.Ternary(0.95)}),
        lambda: pt.constrain(mlp(seed=1), {"6": pt.Ternary()}),
    ],
)
def test_another_models_file(other, path):
    pt.save_packed(pt.constrain(mlp(), {"2": pt.Ternary()}), path)
    assert_refused(other(), path, "another model")


def test_weights_that_left_their_set_are_not_rounded_in_silence(path):
    pt.save_packed(model := pt.constrain(mlp(), {"2": pt.Binary()}), path)
    saved = copy.deepcopy(model)
    model[2].weight.data[0, 0] += 1e-3
    with pytest.raises(ValueError, match=r"2\.weight has left Binary"):
        pt.save_packed(model, path)
    assert_same(pt.load_packed(model, path), saved, 0)
