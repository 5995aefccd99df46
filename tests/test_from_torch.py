"""What docs/from-torch.md says, against torch itself."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.pages import ROOT, run_samples

pytestmark = pytest.mark.usefixtures("standard_promotion")

PAGE = ROOT / "docs" / "from-torch.md"
RECIPES = re.findall(r"^\| `(\w+\(params.*)` \| `(.*)` \|$", PAGE.read_text(), re.MULTILINE)
RNG = np.random.default_rng(0)
START, *GRADIENTS = RNG.normal(size=(5, 12, 4)).astype("float32")


@pytest.fixture
def torch():
    """Imported late, since that takes seconds."""
    return pytest.importorskip("torch")


@pytest.fixture
def optim(torch):
    return torch.optim


def in_torch(make, start, gradients, dtype=None, before_step=lambda optimizer, n: None):
    import torch

    param = torch.tensor(start, dtype=dtype)
    optimizer = make([param])
    for n, grad in enumerate(gradients):
        param.grad = None if grad is None else torch.tensor(grad, dtype=dtype)
        before_step(optimizer, n)
        optimizer.step()
    return param, optimizer.state[param]


def here(tx, start, gradients, dtype=None):
    param = jnp.asarray(start, dtype)
    state, step = tx.init(param), jax.jit(lambda *args: jaxfused.step(tx, *args))
    for grad in gradients:
        param, state = step(None if grad is None else jnp.asarray(grad, dtype), state, param)
    return param, state


def gap(make, tx, start=START, gradients=GRADIENTS, **options):
    """How far apart the two end, as a share of how far torch moves."""
    theirs = in_torch(make, start, gradients, **options)[0].numpy()
    ours = np.asarray(here(tx, start, gradients)[0])
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - start)


@pytest.mark.parametrize(("theirs", "ours"), RECIPES, ids=[theirs for theirs, _ in RECIPES])
def test_a_row_of_the_table_has_torchs_numbers(optim, theirs, ours):
    values = {"lr": 0.1, "wd": 0.3, "optax": optax}
    tx = eval(ours, vars(jaxfused) | values)
    # Some gradients are small enough for `eps` to matter.
    gradients = [grad * np.float32([1, 1, 1e-4, 1e-8]) for grad in GRADIENTS]
    make = eval(f"lambda params: {theirs}", vars(optim) | values)
    assert gap(make, tx, gradients=gradients) < 2e-4


def test_the_sample_is_torchs_loop(torch, optim):
    param = torch.zeros(4, requires_grad=True)
    optimizer = optim.AdamW([param], lr=0.1)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        optimizer.zero_grad()
        ((param - 3) ** 2).sum().backward()
        torch.nn.utils.clip_grad_norm_([param], 1.0)
        optimizer.step()
        scheduler.step()
    assert len(RECIPES) > 10
    ref.assert_close(run_samples(PAGE)[0]["params"]["w"], param.detach().numpy(), 1e-4)


def test_amsgrad_and_nadam_are_other_rules(optim):
    gradients = [10 * GRADIENTS[0], *GRADIENTS]

    def torchs(params):
        return optim.Adam(params, 0.1, amsgrad=True)

    assert gap(torchs, jaxfused.amsgrad(0.1), gradients=gradients) > 0.1
    corrected_last = jaxfused.amsgrad(
        lambda n: 0.1 * (1 - 0.999 ** (n + 1)) ** 0.5, bias_correction_nu=False
    )
    assert gap(torchs, corrected_last, gradients=gradients) < 1e-3
    assert gap(lambda p: optim.NAdam(p, 0.1), jaxfused.adam(0.1, nesterov=True)) > 0.1


def test_rmsprops_momentum_keeps_past_rates(optim):
    def stop(optimizer, n):
        optimizer.param_groups[0]["lr"] = 0.1 * (n == 0)

    theirs, _ = in_torch(lambda p: optim.RMSprop(p, momentum=0.5), [0.0], [[1.0]] * 2, None, stop)
    tx = jaxfused.rmsprop(lambda n: 0.1 * (n == 0), 0.99, momentum=0.5, eps_in_sqrt=False)
    assert [theirs.item(), here(tx, [0.0], [[1.0]] * 2)[0].item()] == pytest.approx([-1, -1.5])


def test_a_missing_gradient(optim):
    tx = jaxfused.adamw(0.5, weight_decay=1.0)
    theirs, state = in_torch(lambda p: optim.AdamW(p, 0.5, weight_decay=1.0), [1.0], [None])
    assert theirs.item() == 1 and "step" not in state
    ours, state = here(tx, [1.0], [None])
    assert ours.item() == 1 and optax.tree.get(state, "count") == 1
    assert here(tx, [1.0], [[0.0]])[0].item() == 0.5


@pytest.mark.parametrize(("size", "limit", "torchs_share"), [(1e-6, 1e-6, 5 / 6), (1e19, 1.0, 0)])
def test_the_clip(torch, size, limit, torchs_share):
    param, grad, clipped = torch.zeros(2), [3 * size, 4 * size], limit * np.array([0.6, 0.8])
    param.grad = torch.tensor(grad)
    torch.nn.utils.clip_grad_norm_([param], limit)
    ref.assert_close(param.grad.numpy(), torchs_share * clipped)
    ref.assert_close(jaxfused.clip_by_global_norm(limit).update(jnp.array(grad), ())[0], clipped)


def test_the_dynamic_scale(torch, optim):
    scaler, param = torch.amp.GradScaler("cpu"), torch.zeros(1, requires_grad=True)
    settings = scaler.get_growth_interval(), scaler.get_growth_factor(), scaler.get_backoff_factor()
    assert dataclasses.astuple(jaxfused.DynamicScale()) == (scaler.get_scale(), *settings)
    optimizer = optim.SGD([param])
    for _ in range(200):
        scaler.scale(param.sum() * torch.nan).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 0
    inner = jaxfused.sgd(optax.linear_schedule(1.0, 0.0, 10))
    tx = jaxfused.skip_nonfinite(inner, loss_scale=jaxfused.DynamicScale())
    _, state = here(tx, [0.0], [[np.nan]] * 200)
    assert [optax.tree.get(state, name) for name in ("loss_scale", "count")] == [2**-14, 0]


def test_16_bit_parameters(torch, optim):
    assert in_torch(optim.Adam, [1.0], [[1e-4]], torch.float16)[0].isinf()
    assert here(jaxfused.adam(0.25), [1.0], [[1e-4]], "float16")[0] == 0.75
    start, gradients = [0.0] * 64, [np.linspace(1, 2, 64)] * 1000
    right = (1 - 0.999**1000) * np.mean(gradients[0] ** 2)
    theirs = in_torch(optim.Adam, start, gradients, torch.bfloat16)[1]["exp_avg_sq"]
    ours = optax.tree.get(here(jaxfused.adam(1e-3), start, gradients, "bfloat16")[1], "nu")
    assert theirs.mean() < 0.7 * right
    assert ours.mean(dtype="float32") == pytest.approx(right, rel=0.1)


@pytest.mark.parametrize(
    ("name", "options", "tx"),
    [
        ("Adam", {}, jaxfused.adam(1)),
        ("Adagrad", {}, jaxfused.adagrad(1, 0)),
        ("RMSprop", {"alpha": 0}, jaxfused.rmsprop(1, decay=0)),
    ],
)
def test_complex_parameters(optim, name, options, tx):
    make = functools.partial(getattr(optim, name), lr=1, **options)
    assert in_torch(make, [0j], [[3 + 4j]])[0].item() == pytest.approx(-1 - 1j, rel=1e-4)
    assert here(tx, [0j], [[3 + 4j]])[0].item() == pytest.approx(-0.6 - 0.8j, rel=1e-4)


def test_complex_gradients_are_conjugates(torch):
    param = torch.tensor(3 + 4j, requires_grad=True)
    param.abs().backward()
    assert jax.grad(jnp.abs)(3 + 4j).item() == pytest.approx(param.grad.item().conjugate())


def test_adagrad_without_eps(optim):
    assert in_torch(lambda p: optim.Adagrad(p, eps=0), [1.0], [[0.0]])[0].isnan()
    assert here(jaxfused.adagrad(0.1, 0, 0, eps_in_sqrt=False), [1.0], [[0.0]])[0] == 1


@pytest.mark.parametrize(
    ("name", "options", "torch_refuses"),
    [
        ("SGD", {"lr": -1}, True),
        ("AdamW", {"weight_decay": -1}, True),
        ("SGD", {"nesterov": True}, True),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.5}, True),
        ("SGD", {"momentum": 2}, False),
        ("SGD", {"dampening": 2}, False),
        ("RMSprop", {"alpha": 2}, False),
    ],
)
def test_only_one_side_refuses(torch, optim, name, options, torch_refuses):
    names = {"lr": "learning_rate", "alpha": "decay"}
    renamed = {names.get(key, key): x for key, x in ({"lr": 1} | options).items()}
    makers = [
        lambda: getattr(jaxfused, name.lower())(**renamed),
        lambda: getattr(optim, name)([torch.zeros(1)], **options),
    ]
    makers[not torch_refuses]()
    with pytest.raises(ValueError):
        makers[torch_refuses]()


def test_muon(torch, optim):
    """torch's bfloat16 iteration is a few percent from float32's."""
    if not hasattr(optim, "Muon"):
        pytest.skip("this torch has no Muon")
    order = {"muon_weight_dimension_numbers": optax.contrib.MuonDimensionNumbers(1, 0)}

    def muon_gap(theirs, **ours):
        tx = jaxfused.muon(0.1, weight_decay=0.1, **ours)
        return gap(lambda p: optim.Muon(p, 0.1, **theirs), tx)

    plain = {"nesterov": False}
    assert muon_gap(plain, **plain, **order) < 0.05
    assert muon_gap(plain, **plain) > 0.3
    assert muon_gap(plain | {"adjust_lr_fn": "match_rms_adamw"}, **plain, consistent_rms=0.2) < 0.05
    # With Nesterov's momentum, this second gradient outweighs the first only here.
    start, gradients = [[0.0]], [[[1.0]], [[-0.42]]]
    assert in_torch(lambda p: optim.Muon(p, 1), start, gradients)[0] < -1
    assert abs(here(jaxfused.muon(1), start, gradients)[0]) < 1e-3
    with pytest.raises(ValueError, match="2D"):
        optim.Muon([torch.zeros(3)])
