import copy
import io
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from array_api_compat import array_namespace
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.preconditioning import cholesky_qr

torch = pytest.importorskip("torch")
nn, WhitenedGradient = torch.nn, dfl.torch.WhitenedGradient
X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))


def loss(net):
    logits = net(X.to(next(net.parameters()))).float()
    return nn.functional.cross_entropy(logits, Y.to(logits.device))


def train(net, optimizer, steps, *schedulers):
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step(lambda: loss(net).backward())
        for scheduler in schedulers:
            scheduler.step()
    return loss(net).item()


def flat(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def test_it_agrees_with_the_optax_version(rng):
    start = [rng.normal(size=s) for s in [(8, 6), (6, 8), (8,), (), (12, 4), (4, 3, 3, 3), (97, 5)]]
    tensors, options = [torch.tensor(a) for a in start], {"total_steps": 200, "weight_decay": 0.1}
    ours, theirs = WhitenedGradient(tensors, **options), dfl.whitened_gradient(**options)
    params, state = start, theirs.init(start)
    for _ in range(200):
        grads = [np.asarray(a + rng.normal(size=a.shape)) for a in start]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        ours.step()
        updates, state = theirs.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    for tensor, array, first in zip(tensors, params, start, strict=True):
        assert_allclose(tensor, array, atol=1e-8)
        assert abs(array - first).max() > 0.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_restored_run_equals_an_unbroken_one(dtype, device):
    net, file = network().to(device, dtype), io.BytesIO()
    train(net, optimizer := WhitenedGradient(net.parameters(), 100), 25)
    torch.save(optimizer.state_dict(), file)
    restored = WhitenedGradient((twin := copy.deepcopy(net)).parameters(), 100)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert train(net, optimizer, 75) == train(twin, restored, 75) < 0.45
    assert torch.equal(flat(net), flat(twin))
    assert restored.state_dict()["state"][0]["whitening.momentum"].dtype == torch.float32


def test_a_scheduler_takes_over_the_decay():
    plain, scheduled = network(), network()
    train(plain, WhitenedGradient(plain.parameters(), 40), 40)
    optimizer = WhitenedGradient(scheduled.parameters(), 40)
    train(
        scheduled, optimizer, 40, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 40)
    )
    assert_allclose(flat(plain), flat(scheduled), atol=1e-3)


def test_groups_and_parameters_that_are_frozen_unused_or_added():
    net, unused = network(seed=2), nn.Parameter(torch.ones(8))
    net[0].bias.requires_grad_(False)
    before = copy.deepcopy(net)
    groups = [{"params": [*net[0].parameters(), unused]}, {"params": net[1].parameters(), "lr": 0}]
    train(net, optimizer := WhitenedGradient(groups, weight_decay=0.1), 20)
    moved = [
        not torch.equal(a, b) for a, b in zip(net.parameters(), before.parameters(), strict=True)
    ]
    assert (moved[:2], moved[4:], (unused == 1).all()) == ([True, False], [False, False], True)
    assert torch.equal(net[1].weight, before[1].weight)
    assert len(optimizer.state_dict()["state"]) == 3
    net[0].bias.requires_grad_(True)
    optimizer.add_param_group({"params": net[3].parameters()})
    assert train(net, optimizer, 100) < 0.1
    assert not torch.equal(net[0].bias, before[0].bias)
    assert not torch.equal(net[0].bias, before[0].bias)


def test_a_sparse_gradient_counts_as_its_dense_form():
    tables = [
        nn.Embedding.from_pretrained(X.clone(), freeze=False, sparse=flag) for flag in (False, True)
    ]
    for table in tables:
        optimizer = WhitenedGradient(table.parameters())
        for step in range(20):
            optimizer.zero_grad()
            table(torch.tensor([step % 7, 3])).square().sum().backward()
            optimizer.step()
    assert torch.equal(*map(flat, tables))
    assert torch.equal(tables[0].weight[7:], X[7:])


def test_rows_that_no_batch_reads_do_not_change_a_tables_steps():
    found = []
    for height in (101, 10_007):
        table = nn.Embedding.from_pretrained(torch.ones(height, 6), freeze=False, sparse=True)
        optimizer = WhitenedGradient(table.parameters())
        for step in range(25):
            optimizer.zero_grad()
            rows, before = torch.tensor([step % 7, 3, 3, 9]), table.weight.detach().clone()
            (table(rows) - X[rows]).square().sum().backward()
            optimizer.step()
            assert (table.weight != before).any(1).nonzero()[:, 0].equal(rows.unique())
        found.append(table.weight[:10])
    torch.testing.assert_close(*found)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted():
    net = network()
    train(net, optimizer := WhitenedGradient(net.parameters(), weight_decay=0.1), 7)
    point, state = flat(net), copy.deepcopy(optimizer.state_dict()["state"][0])
    net[0].weight.grad[0, 0] = torch.nan
    optimizer.step()
    after = optimizer.state_dict()["state"][0]
    changed = {name for name in state if not np.array_equal(state[name], after[name])}
    assert changed == {"step", "skipped", "relative_step"}
    assert (optimizer.skipped, torch.equal(flat(net), point)) == (1, True)


def test_autocast_a_scaler_clipping_and_a_compiled_model():
    net, scaler = torch.compile(network(), backend="eager"), torch.amp.GradScaler("cpu")
    optimizer = WhitenedGradient(net.parameters(), 120)
    for _ in range(120):
        with torch.autocast("cpu", torch.bfloat16):
            scaler.scale(loss(net)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert loss(net) < 0.3


def test_a_step_never_reads_a_value():
    net = network().to("meta")  # Reading one of these tensors raises an error.
    optimizer = WhitenedGradient(net.parameters(), 20, weight_decay=0.1)
    for _ in range(3):
        net(X.to("meta")).sum().backward()
        optimizer.step()
    assert optimizer.relative_step.is_meta


def noisy_steps(optimizer, steps, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = torch.tensor(1 + rng.normal(size=p.shape)).to(p)
        optimizer.step()


def matrices(devices, dtype=torch.float64):
    """Twelve of one shape, which a GPU factorises by Cholesky QR, and two for Householder's."""
    shapes = [(24, 24)] * 12 + [(8, 6), (8,)]
    pairs = zip(shapes, itertools.cycle(devices))
    return [nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for shape, device in pairs]


@needs_cuda
@pytest.mark.parametrize(
    ("first", "then"),
    [(["cuda"], None), (["cpu", "cuda"], None), (["cpu"], "cuda"), (["cuda"], "cpu")],
)
def test_a_run_does_not_depend_on_where_its_parameters_are(first, then):
    def run(first, then):
        optimizer = WhitenedGradient(tensors := matrices(first), 60, weight_decay=0.1)
        noisy_steps(optimizer, 25)
        if then:
            nn.ParameterList(tensors).to(then)
        noisy_steps(optimizer, 35, seed=1)
        assert optimizer.relative_step.device.type == (then or first[-1])
        return torch.cat([p.detach().cpu().flatten() for p in tensors])

    assert_allclose(found := run(first, then), run(["cpu"], None), atol=1e-8)
    assert abs(found - 1).max() > 0.1


@needs_cuda
def test_a_step_never_waits_for_the_gpu():
    optimizer = WhitenedGradient(tensors := matrices(["cuda"], torch.float32), 20, weight_decay=0.1)
    for p in tensors:
        p.grad = torch.randn_like(p)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(12):
            optimizer.step()
            tensors[0].grad = None
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
def test_the_bases_stay_orthogonal_under_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    noisy_steps(optimizer := WhitenedGradient(matrices(["cuda"], torch.float32)), 100)
    basis = optimizer.state_dict()["state"][0]["whitening.left.basis"][0].double().cpu()
    assert_allclose(basis.T @ basis, np.eye(24), atol=1e-5)
    assert basis.abs().max() < 0.99


def test_the_factorisation_for_gpus_agrees_with_householders(rng):
    matrices = torch.tensor(rng.normal(size=(3, 2, 16, 16)))
    matrices[0, 0] = 0
    found = cholesky_qr.orthogonalise(array_namespace(matrices), matrices, dfl.torch.ranks._divide)
    assert_allclose(found.abs(), torch.linalg.qr(matrices).Q.abs(), atol=1e-12)


def test_a_steady_gradient_goes_far():
    torch.manual_seed(0)
    net = nn.Linear(6, 1)
    optimizer = WhitenedGradient(net.parameters(), total_steps=200)
    for _ in range(200):
        optimizer.zero_grad()
        (net(X) - X[:, :1] - 10).square().mean().backward()
        optimizer.step()
    assert_allclose(flat(net), [1, 0, 0, 0, 0, 0, 10], atol=0.05)


def test_a_gan_does_not_diverge():
    """The generator's gradient all but vanishes whenever it has fooled the critic."""
    torch.manual_seed(1)
    critic, generator = (
        nn.Sequential(
            nn.Linear(n, 64), nn.LeakyReLU(), nn.Linear(64, 64), nn.LeakyReLU(), nn.Linear(64, m)
        )
        for n, m in [(2, 1), (8, 2)]
    )
    players = {net: WhitenedGradient(net.parameters(), 400) for net in (critic, generator)}
    for _ in range(400):
        for net, optimizer in players.items():
            real, fake = (
                2 * nn.functional.normalize(torch.randn(64, 2)),
                generator(torch.randn(64, 8)),
            )
            margins = torch.cat([critic(real), -critic(fake)]) if net is critic else critic(fake)
            optimizer.zero_grad()
            nn.functional.softplus(-margins).mean().backward()
            optimizer.step()
    assert 1 < generator(torch.randn(1000, 8)).norm(dim=1).median() < 4


def test_a_complex_layer_is_trained():
    torch.manual_seed(0)
    x, truth = torch.randn(64, 6, dtype=torch.cfloat), torch.randn(6, 4, dtype=torch.cfloat) / 3
    net = nn.Linear(6, 4, dtype=torch.cfloat)
    optimizer = WhitenedGradient(net.parameters(), total_steps=300)
    for _ in range(300):
        optimizer.zero_grad()
        (net(x) - x @ truth).abs().square().mean().backward()
        optimizer.step()
    assert_allclose(net.weight.detach().T, truth, atol=0.01)


def test_bad_input():
    with pytest.raises(ValueError, match="total_steps"):
        WhitenedGradient(network().parameters(), 1e-3)
    net = network()
    train(net, optimizer := WhitenedGradient(net.parameters()), 1)
    other = nn.Sequential(nn.Linear(7, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    with pytest.raises(ValueError, match="shape"):
        WhitenedGradient(other.parameters()).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("loaded", "other"), [("import dualflat.torch", "jax"), ("from dualflat import *", "torch")]
)
def test_neither_library_loads_the_other(loaded, other):
    program = f"{loaded}; import sys; print({other!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.slow
def test_two_processes_equal_one(tmp_path):
    command = [sys.executable, Path(__file__).with_name("torch_ranks.py"), tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_run_in_trainer_resumes_from_its_checkpoint(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    rows = [dict.fromkeys(["input_ids", "labels"], (torch.arange(8) + i) % 16) for i in range(64)]
    options = {"max_steps": 80, "save_steps": 40, "disable_tqdm": True, "use_cpu": True}

    def run(checkpoint):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        optimizers = WhitenedGradient(model.parameters(), 80), None
        arguments = transformers.TrainingArguments(tmp_path, **options)
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers).train(
            checkpoint
        )
        return model

    whole, resumed = run(None), run(str(tmp_path / "checkpoint-40"))
    assert_allclose(flat(whole), flat(resumed), atol=1e-6)
    assert whole(**{name: a[None] for name, a in rows[0].items()}).loss < 1.5
