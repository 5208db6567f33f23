"""FastEMSA on the models that people really write."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, assert_same, flat, mlp, regression, rules, tensors_in, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import pontryagin as pt


def assert_all_train(model, x, y, steps=40, loss=F.mse_loss):
    before, optimizer = copy.deepcopy(dict(model.named_parameters())), pt.FastEMSA(model)
    losses = train(model, optimizer, x, y, steps, loss)
    assert losses[-1] < 0.9 * losses[0]
    assert [name for name, now in model.named_parameters() if torch.equal(now, before[name])] == []
    return optimizer


@pytest.mark.parametrize("shape", [(32, 4), (8, 5, 4)])
def test_in_place_operations(shape, float64):
    def in_place(self, x):
        hidden = F.relu(self.a(x), inplace=True)
        out = self.b(hidden)
        out += hidden
        return self.c(out)

    def out_of_place(self, x):
        hidden = F.relu(self.a(x))
        return self.c(self.b(hidden) + hidden)

    x, parts = torch.randn(shape), {"a": nn.Linear(4, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, 1)}
    models = [Wired(function, **copy.deepcopy(parts)) for function in (in_place, out_of_place)]
    for model in models:
        assert set(rules(assert_all_train(model, x, x[..., :1].sin())).values()) == {"closed form"}
    assert_same(*models)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_weights_that_no_module_applies_take_rows_from_the_graph_or_else_gradients(checkpointed):
    def forward(self, x):
        x = checkpoint(self.block, x, use_reentrant=False) if checkpointed else self.block(x)
        return F.linear(x @ self.mix, self.out)

    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = Wired(forward, block=block, mix=nn.Parameter(torch.eye(8)), out=nn.Parameter(torch.randn(1, 8) / 3))
    x = torch.randn(16, 5, 8)
    optimizer = assert_all_train(model, x, x[..., :1].flip(1))
    reasons = {entry.name: entry.reason for entry in optimizer.plan()}
    assert reasons["block.linear1.weight"].endswith("from rows")
    assert reasons["mix"].endswith("from gradients")
    assert optimizer._recorder.head.weight is model.out
    for name in ("block.self_attn.in_proj_weight", "block.self_attn.out_proj.weight"):
        assert reasons[name].endswith("from gradients" if checkpointed else "from rows")
    assert reasons["block.self_attn.in_proj_bias"] == "a last column of its weight"
    with torch.no_grad():
        assert model.eval()(x).isfinite().all()


def test_a_tied_embedding_and_head_have_one_state():
    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 11, bias=False))
    model[3].weight = model[0].weight
    tokens = torch.arange(11).repeat(12)
    optimizer = assert_all_train(model, tokens, (tokens + 1) % 11, loss=F.cross_entropy)
    assert optimizer.plan()[0].reason == "inputs 6, 11 tokens, from rows"
    assert len(optimizer.state) == 3


@pytest.mark.parametrize("head", ["module", "product", "frozen"])
def test_a_growing_residual_stream_does_not_pass_for_progress(head):
    """The labels are noise, so the loss cannot fall. Behind the norm, costates shrink as the stream grows."""

    def forward(self, tokens):
        x = self.table(tokens)
        x = self.norm(x + self.branch(x) + self.offset)
        return x @ self.table.weight.T if head == "product" else self.head(x)

    parts = {"table": nn.Embedding(20, 8), "branch": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 20)}
    model = Wired(forward, **parts)
    nn.init.normal_(model.table.weight, std=0.1)
    if head == "module":
        model.head.weight = model.table.weight
    else:
        model.head.requires_grad_(False)
    optimizer, direction = pt.FastEMSA(model, lr=1e-3), torch.randn(8)
    for step in range(30):
        model.offset = direction * step
        train(model, optimizer, *torch.randint(20, (2, 256)), 1, F.cross_entropy)
    assert optimizer._control.progress > 0.5


def test_a_rare_tokens_row_moves_about_as_far_as_a_common_ones():
    table = nn.Embedding(50, 8)
    optimizer, start = pt.FastEMSA(table, lr=1e-3), table.weight.detach().clone()
    tokens = torch.cat([torch.arange(25).repeat(40), torch.arange(25, 49)])
    train(table, optimizer, tokens, (start + 3 * F.normalize(torch.randn(50, 8)))[tokens], 40)
    moves = (table.weight - start).norm(dim=1)
    assert 0.5 < moves[25:49].median() / moves[:25].median() < 2
    assert moves[49] == 0


def test_a_complex_weight_moves_as_its_pairs_of_reals_do(float64):
    x, y = torch.randn(2, 32, 4, 3, dtype=torch.cdouble)
    weight, ends = torch.randn(4, 4, 3, dtype=torch.cdouble) / 4, []
    for view, stored in ((lambda w: w, weight), (torch.view_as_complex, torch.view_as_real(weight))):
        parameter = nn.Parameter(stored.clone())
        model = Wired(lambda self, x, view=view: torch.einsum("bim,iom->bom", x, view(self.w)), w=parameter)
        optimizer = assert_all_train(model, x, y, loss=lambda out, target: (out - target).abs().square().mean())
        assert rules(optimizer) == {"w": "closed form"}
        ends.append(view(parameter))
    torch.testing.assert_close(*ends)


def test_a_decoder_of_transposed_convolutions_trains_ahead_of_adam():
    x, ends = torch.randn(64, 2, 6).cumsum(2), []
    y = F.interpolate(x[:, :1] - x[:, 1:], 24, mode="linear")
    for make in (pt.FastEMSA, *(lambda m, lr=lr: torch.optim.Adam(m.parameters(), lr) for lr in (0.01, 0.03))):
        torch.manual_seed(0)
        model = nn.Sequential(nn.ConvTranspose1d(2, 8, 4, 2, 1), nn.GELU(), nn.ConvTranspose1d(8, 1, 4, 2, 1))
        ends.append(min(train(model, make(model), x, y, 150)))
    assert ends[0] < min(ends[1:])


def test_a_layer_called_twice_moves_as_if_called_once(float64):
    (x, y), whole = regression(10), mlp()
    split = Wired(lambda self, x: torch.cat([self.net(x[:7]), self.net(x[7:])]), net=mlp())
    for model in (whole, split):
        train(model, pt.FastEMSA(model), x, y, 20)
    assert_same(whole, split)


def test_two_layers_that_share_a_weight():
    model = mlp()
    model[4].weight = model[2].weight
    assert rules(assert_all_train(model, *regression()))["2.weight"] == "closed form"


def test_what_has_no_gradient_does_not_move_and_holds_back_nothing():
    def forward(self, x):
        hidden = self.frozen(self.always(self.first(x)).tanh())
        return self.head(hidden + self.odd(hidden) if self.use_odd else hidden)

    square = {name: nn.Linear(8, 8) for name in ("always", "odd", "unused", "frozen")}
    model, (x, y) = Wired(forward, first=nn.Linear(4, 8, bias=False), head=nn.Linear(8, 1), **square), regression()
    model.frozen.weight.requires_grad_(False)
    optimizer = pt.FastEMSA(model, weight_decay=0.1)
    for step in range(40):
        model.use_odd = step % 2 == 1
        model.frozen.weight.requires_grad_(step >= 20)
        model.always.bias.requires_grad_(not 10 <= step < 30)
        before = copy.deepcopy(model.state_dict())
        train(model, optimizer, x, y, 1)
        for name, parameter in model.named_parameters():
            assert torch.equal(parameter, before[name]) == (parameter.grad is None), (step, name)
    assert rules(optimizer)["frozen.weight"] == rules(optimizer)["odd.weight"] == "closed form"


def test_an_unused_head_with_fewer_rows_does_not_shorten_steps(float64):
    def forward(self, x):
        output = self.net(x)
        self.pooler(output[:, 0])
        return output

    x, models = torch.randn(4, 32, 4), (mlp(), Wired(forward, net=mlp(), pooler=nn.Linear(1, 1)))
    for model in models:
        train(model, pt.FastEMSA(model), x, x[..., :1].sin(), 20)
    assert_same(models[0], models[1].net)


def test_a_layer_whose_gradient_has_become_zero_rests():
    optimizer = pt.FastEMSA(model := mlp())
    train(model, optimizer, *regression(), 10)
    before = flat(model)
    train(model, optimizer, *regression(), 10, lambda output, _: 0 * output.sum())
    assert torch.equal(flat(model), before)


def test_complex_sparse_and_keyword_inputs_and_a_change_of_precision():
    x, y = regression()
    assert_all_train(nn.Linear(4, 1, dtype=torch.cfloat), x * 1j, y, loss=lambda out, t: (out - t).abs().mean())
    assert_all_train(nn.Linear(4, 1), x.to_sparse(), y)
    model = Wired(lambda self, x: self.fc(input=self.norm(x)), norm=nn.LayerNorm(4), fc=nn.Linear(4, 1))
    optimizer = assert_all_train(model, x, y)
    assert rules(optimizer)["fc.weight"] == "closed form"
    losses = train(model.double(), optimizer, x.double(), y.double() + 1, 40)
    assert losses[-1] < losses[0]


def test_every_kind_of_parameter_trains():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x.flip(-1))

    def forward(self, tokens):
        x = self.lstm(self.layer_norm(self.embedding(tokens) + self.sparse(tokens)))[0]
        x = self.up(self.depthwise(self.batch_norm(x.mT))).mean(2)
        return self.scalar * self.doubled(self.normed(x).tanh()) * self.phase.abs()

    model = Wired(
        forward,
        embedding=nn.Embedding(9, 6),
        sparse=nn.Embedding(9, 6, sparse=True),
        layer_norm=nn.LayerNorm(6),
        lstm=nn.LSTM(6, 6, batch_first=True),
        batch_norm=nn.BatchNorm1d(6),
        depthwise=nn.Conv1d(6, 6, 2, groups=6),
        up=nn.ConvTranspose1d(6, 6, 2),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
        doubled=Doubled(6, 1),
        scalar=nn.Parameter(torch.tensor(1.0)),
        phase=nn.Parameter(torch.tensor([1 + 1j])),
    )
    tokens = torch.randint(9, (64, 4))
    plan = rules(assert_all_train(model, tokens, tokens[:, :1] / 4 - 1))
    closed = {name.partition(".")[0] for name, rule in plan.items() if rule == "closed form"}
    assert closed == {"embedding", "sparse", "lstm", "depthwise", "up", "normed", "doubled"}


def test_a_model_without_affine_layers():
    x = torch.randn(32, 4)
    assert_all_train(nn.LayerNorm(4), x, x + 1)


def state_bytes(optimizer):
    return sum(tensor.nbytes for tensor in tensors_in(optimizer.state))


@pytest.mark.parametrize("shape", [(16, 50_000), (50_000, 16), (301, 7), (130, 700)])
def test_wide_layers_take_low_rank_or_diagonal_factors(shape):
    model, x = nn.Linear(*shape), torch.randn(32, shape[0])
    optimizer = assert_all_train(model, x, torch.zeros(32, shape[1]), steps=20)
    assert state_bytes(optimizer) == optimizer.plan().state_bytes < 4 * 2**20 + 8 * model.weight.numel()


@pytest.mark.parametrize("width", [128, 192, 768])
def test_state_on_a_transformer_is_at_most_one_and_a_half_times_adamws(width):
    with torch.device("meta"):
        model = nn.ModuleList(
            [nn.Embedding(65, width), *(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in "12")]
        )
    assert pt.FastEMSA(model).plan().state_bytes <= 1.5 * sum(2 * p.nbytes for p in model.parameters())


def test_more_rows_pay_for_richer_factors():
    reasons = []
    for rows in (32, 256, 2048):
        optimizer = pt.FastEMSA(model := nn.Linear(300, 700))
        train(model, optimizer, torch.randn(rows, 300), torch.zeros(rows, 700), 1)
        reasons.append(optimizer.plan()[0].reason)
    assert reasons == [
        "inputs 301 at rank 16, outputs 700 at rank 16, from rows",
        "inputs 301 at rank 32, outputs 700 at rank 32, from rows",
        "inputs 301, outputs 700 at rank 100, from rows",
    ]


def test_only_fast_emsa_takes_parameters_in_place_of_the_model():
    for optimizer in (pt.EMSA, pt.MSA, pt.GradientMSA):
        with pytest.raises(TypeError, match="pass the model"):
            optimizer(mlp().parameters())
    with pytest.raises(TypeError, match="first argument must be the model"):
        pt.FastEMSA(mlp().parameters(), params=[])


def test_parameters_alone_train_far_ahead_of_adam_and_resume_bit_for_bit():
    def build():
        model = nn.Sequential(mlp(outputs=8), nn.Linear(8, 8, bias=False), nn.LayerNorm(8), nn.Linear(8, 1))
        return model, pt.FastEMSA(model.parameters(), lr=0.03)

    (x, y), (model, optimizer), (twin, resumed) = regression(256), build(), build()
    adams = [train(m := build()[0], torch.optim.Adam(m.parameters(), lr), x, y, 300)[-1] for lr in (0.003, 0.01)]
    train(model, optimizer, x, y, 37)
    assert not any(module._forward_hooks for module in model.modules())
    assert [entry.rule for entry in optimizer.plan()] == list(rules(pt.FastEMSA(model)).values())
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert (losses := train(model, optimizer, x, y, 263)) == train(twin, resumed, x, y, 263)
    assert losses[-1] < min(adams) / 3


def test_parameters_alone_keep_a_copied_models_weights_in_their_sets():
    model = copy.deepcopy(pt.constrain(mlp(), {"2": pt.Binary()}))
    start = model[2].weight.sign()
    losses = train(model, pt.FastEMSA(model.parameters()), *regression(), 60)
    assert losses[-1] < losses[0] / 3
    assert not torch.equal(model[2].weight.sign(), start)
    assert torch.equal(model[2].weight.abs(), model[2].weight_scale[:, None].expand(16, 16))


def test_a_bias_with_no_effect_neither_drifts_nor_stalls_its_layer():
    """Before a BatchNorm its gradient is rounding error, which whitening would blow up."""
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    losses = train(model, pt.FastEMSA(model.parameters()), *regression(), 300)
    assert losses[-1] < losses[0] / 100
    assert model[0].bias.abs().max() < 5


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("given", [lambda model: model, nn.Module.parameters], ids=["model", "parameters"])
def test_layers_with_no_inputs_no_outputs_or_no_shape_yet(given):
    def forward(self, x):
        return self.head(self.lazy(x).tanh()) + self.from_nothing(self.to_nothing(x))

    parts = {"to_nothing": nn.Linear(4, 0), "from_nothing": nn.Linear(0, 1), "head": nn.LazyLinear(1)}
    model = Wired(forward, lazy=nn.LazyLinear(16), **parts)
    optimizer = pt.FastEMSA(given(model))
    assert "not chosen yet" in str(optimizer.plan())
    losses = train(model, optimizer, *regression(), 100)
    assert losses[-1] < losses[0] / 5
    assert model.from_nothing.bias != 0


def test_a_coefficient_added_later_travels_far_while_the_network_settles():
    (x, y), model, stiffness = regression(), mlp(), nn.Parameter(torch.tensor(1.0))
    optimizer = pt.FastEMSA(model)
    train(model, optimizer, x, y, 100)
    optimizer.add_param_group({"params": [stiffness]})
    train(model, optimizer, x, y, 400, lambda out, target: F.mse_loss(out, target) + 1e-6 * (stiffness - 9).square())
    assert stiffness.item() == pytest.approx(9, abs=1)


def test_deepxdes_external_variables_train():
    """Its `Model` calls `step(closure)` like this, and tells an optimizer that it did not build of no variables."""

    class Model:
        external_trainable_variables = (torch.tensor(0.0, requires_grad=True),)

        def train_step(self):
            def closure():
                optimizer.zero_grad()
                (net(regression()[0]).square().mean() + (self.external_trainable_variables[0] - 1).square()).backward()

            closure.__module__ = "deepxde.model"
            optimizer.step(closure)

    optimizer, model = pt.FastEMSA(net := mlp()), Model()
    for _ in range(100):
        model.train_step()
    assert model.external_trainable_variables[0].item() == pytest.approx(1, abs=0.2)


def test_a_subset_and_a_parameter_outside_the_model():
    (x, y), model, offset = regression(), mlp(), nn.Parameter(torch.zeros(()))
    first = flat(model[0])
    optimizer = pt.FastEMSA(model, params=[*model[1:].parameters(), offset])
    losses = train(model, optimizer, x, y, 60, lambda output, target: F.mse_loss(output + offset, target))
    assert losses[-1] < losses[0] / 3
    assert torch.equal(flat(model[0]), first)
    assert offset != 0
    assert rules(optimizer)["0.weight"] == "frozen"
    assert "(outside the model)" in str(optimizer.plan())


def test_function_transforms_inside_the_loss():
    (x, y), model = regression(), mlp()
    optimizer, losses = pt.FastEMSA(model), []
    for _ in range(30):
        optimizer.zero_grad()
        jacobian = torch.func.vmap(torch.func.jacrev(model))(x)
        losses.append(F.mse_loss(model(x), y) + 0.01 * jacobian.square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("seed", range(12))
def test_random_architectures_and_loops_agree_with_the_plain_loop(seed, float64):
    draw, channels, layers = random.Random(seed), 2, []
    torch.manual_seed(seed)
    for _ in range(draw.randint(0, 2)):
        wider = channels * draw.randint(1, 2)
        options = {"groups": draw.choice([1, channels]), "bias": draw.random() < 0.7, "dilation": draw.randint(1, 2)}
        layers += [nn.Conv1d(channels, wider, 3, padding="same", **options), nn.ReLU(inplace=draw.random() < 0.5)]
        channels = wider
    width = 60
    for _ in range(draw.randint(1, 3)):
        wider = draw.choice([width, 7, 150])
        layer = nn.Linear(width, wider, bias=draw.random() < 0.7)
        layers += [pt.Residual(layer, 0.5) if wider == width else layer, draw.choice([nn.Tanh(), nn.LayerNorm(wider)])]
        width = wider
    plain = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * width, 2))
    draw.choice(list(plain.parameters())[:-2]).requires_grad_(False)
    odd, x, norm = copy.deepcopy(plain), torch.randn(24, 2, 60), draw.choice(["rms", "spectral"])
    y = x.mean(2) * 5
    losses = train(plain, pt.FastEMSA(plain, norm=norm), x, y, 12)
    optimizer = pt.FastEMSA(odd, norm=norm)
    for _ in range(12):
        draw.choice([odd, optimizer]).zero_grad(set_to_none=draw.random() < 0.5)
        for rows in torch.arange(24).tensor_split(sorted(draw.sample(range(1, 24), draw.randint(0, 2)))):
            with torch.set_grad_enabled(draw.random() < 0.5):
                odd(x[:3])
            (F.mse_loss(odd(x[rows]), y[rows]) * len(rows) / 24).backward()
        optimizer.step()
        if draw.random() < 0.2:
            state, optimizer = optimizer.state_dict(), pt.FastEMSA(odd)
            optimizer.load_state_dict(state)
    assert losses[-1] < losses[0]
    assert_same(plain, odd)


@pytest.mark.parametrize("how", ["eager", "compiled", "parameters"])
def test_a_lightly_weighted_head_does_not_hold_back_the_others(how):
    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return torch.cat([self.main(hidden), 1e-2 * self.side(hidden)], 1)

    torch.compiler.reset()
    (x, y), model = regression(), Wired(forward, trunk=mlp(outputs=16), main=nn.Linear(16, 1), side=nn.Linear(16, 1))
    optimizer = pt.FastEMSA(model.parameters() if how == "parameters" else model)
    network = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    losses = train(network, optimizer, x, torch.cat([y, 1e-2 * y], 1), 150)
    assert min(losses) < losses[0] / 200


def test_the_order_of_the_groups_hardly_matters():
    ends = []
    for order in (1, -1):
        parameters = list((model := mlp(activation=nn.Sigmoid)).parameters())
        groups = [{"params": parameters[:2]}, {"params": parameters[2:]}][::order]
        ends.append(min(train(model, pt.FastEMSA(groups), *regression(), 300)))
    assert max(ends) < 0.02


@pytest.mark.parametrize("shape", [(1, 32, 32), (1, 4, 16, 16)])
def test_a_table_of_positions_is_learnt_in_any_memory_format(shape):
    table = torch.zeros(shape)
    table = nn.Parameter(table.to(memory_format=torch.channels_last) if table.ndim == 4 else table)
    model = Wired(lambda self, _: self.table, table=table)
    assert train(model, pt.FastEMSA(model), None, 0.5 * torch.randn(shape), 200)[-1] < 0.01


@pytest.mark.parametrize("when", ["before the first step", "mid-run", "in a copy"])
def test_parameters_that_are_constrained_later_stay_in_their_sets(when):
    optimizer = pt.FastEMSA((model := mlp()).parameters())
    train(model, optimizer, *regression(), 0 if when == "before the first step" else 20)
    pt.constrain(model, {"2": pt.Binary()})
    if when == "in a copy":
        train(model, optimizer, *regression(), 5)
        optimizer, model = copy.deepcopy((optimizer, model))
    start, (x, y) = model[2].weight.sign(), regression()
    train(model, optimizer, x, -3 * y, 100)  # A narrow layer flips no weight for a task that the others soon fit.
    assert not torch.equal(model[2].weight.sign(), start)
    assert torch.equal(model[2].weight.abs(), model[2].weight_scale[:, None].expand(16, 16))


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_unfreezing_a_layer_with_large_inputs_between_samplings(name):
    (x, y), model = regression(), mlp()
    model[0].weight.data /= 1000
    optimizer = pt.FastEMSA(model)
    getattr(model[0], name).requires_grad_(False)
    before = train(model, optimizer, 1000 * x, y, 60)
    getattr(model[0], name).requires_grad_(True)
    assert max(train(model, optimizer, 1000 * x, y, 10)) < 5 * max(before[-20:])


def test_a_head_swapped_into_a_group_trains_and_dropped_state_is_made_anew():
    optimizer = pt.FastEMSA(model := mlp())
    train(model, optimizer, *regression(), 5)
    model[-1] = nn.Linear(16, 1)
    optimizer.param_groups[0]["params"], start = list(model.parameters()), flat(model[-1])
    train(model, optimizer, *regression(), 5)
    del optimizer.state[model[4].weight]
    train(model, optimizer, *regression(), 5)
    assert not torch.equal(flat(model[-1]), start)
    assert "momentum" in optimizer.state[model[4].weight]
