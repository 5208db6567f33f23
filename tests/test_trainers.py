"""Real trainers and architectures, through the examples. The models are tiny, and nothing is downloaded."""

import copy

import own_maximiser
import physics_informed
import pytest
import torch
from problems import assert_same, rules

import pontryagin as pt


def test_the_physics_informed_example():
    assert physics_informed.solve(pt.FastEMSA) < 1e-3


def test_a_supplied_maximiser_recovers_weights_that_have_no_derivative():
    planted = torch.randint(-3, 4, (2, 4)).float()
    assert torch.equal(own_maximiser.recover(planted), planted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_with_accumulation_clipping_and_a_resume(precision, tmp_path):
    lightning = pytest.importorskip("lightning")
    import with_lightning

    options = {
        "epochs": 6,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 1.0,
        "precision": precision,
        "accelerator": "cpu",
    }
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = with_lightning.train(callbacks=[saver], enable_checkpointing=True, **options)
    assert_same(whole, with_lightning.train(seed=1, resume_from=tmp_path / "epoch=2.ckpt", **options), 0)
    x, y = with_lightning.sample(500, 1)
    assert (whole(x) - y).square().mean() < y.var() / 3


def test_the_hugging_face_trainer_with_a_resume(tmp_path):
    transformers = pytest.importorskip("transformers")
    from with_transformers import trainer_for

    start = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    )
    rows = [{"input_ids": row, "labels": row} for row in (torch.randint(20, (200, 1)) + torch.arange(8)) % 20]
    models = copy.deepcopy(start), copy.deepcopy(start)
    for model, checkpoint in zip(models, (None, str(tmp_path / "checkpoint-20")), strict=True):
        optimizer = pt.FastEMSA(model)
        trainer = trainer_for(model, optimizer, rows, tmp_path, 40, gradient_accumulation_steps=2, use_cpu=True)
        trainer.train(resume_from_checkpoint=checkpoint)
    assert_same(*models, 0)
    assert trainer.evaluate(rows[:32])["eval_loss"] < 2.5  # Guessing scores 3.
    assert {rule for name, rule in rules(optimizer).items() if ".c_" in name} == {"closed form"}


def test_the_blocks_of_a_hugging_face_resnet_are_found():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[2, 3], layer_type="basic", num_labels=3
    )
    model, x, y = transformers.ResNetForImageClassification(config), torch.randn(32, 3, 16, 16), torch.randint(3, (32,))
    run = pt.fit(model, (x, y), "cross_entropy", steps=30)
    assert run.history["loss"][-1] < run.history["loss"][0] / 2
    names = [f"resnet.encoder.stages.{stage}.layers.{layer}" for stage, layer in ((0, 0), (0, 1), (1, 1), (1, 2))]
    assert list(pt.analysis.lesion(model, x, y, "cross_entropy").without) == names
    assert "Paths by length" in pt.inspect(model, x, y, "cross_entropy", history=run.history).html()
