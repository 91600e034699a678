"""What PyTorch and its tools expect of an optimizer. AdamW passes each test too, as a control."""

import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.distributed.checkpoint import state_dict as checkpoint  # noqa: E402
from torch.optim import lr_scheduler, swa_utils  # noqa: E402

from dualflat.torch import WhitenedGradient  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
OURS = partial(WhitenedGradient, total_steps=40, weight_decay=0.1)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(params=[OURS, partial(torch.optim.AdamW, lr=0.02)], ids=["ours", "AdamW"])
def make(request):
    return request.param


def network():
    """The first two layers share their stacks."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def backward(net):
    net.zero_grad()
    x = X.to(net[0].weight)
    (loss := (net(x)[:, 0] - x[:, 0] * x[:, 1]).square().mean()).backward()
    return loss


def train(net, step, count, after=lambda: None):
    """The weights after some steps. `step` is an optimizer, or stands in for its method."""
    for _ in range(count):
        backward(net)
        getattr(step, "step", step)()
        after()
    net.zero_grad()
    return weights(net)


def weights(net):
    return torch.cat([p.detach().flatten() for p in net.parameters()])


def trained(make, count=7):
    train(net := network(), optimizer := make(net.parameters()), count)
    return net, optimizer


def unbroken(make, count=12):
    return weights(trained(make, count)[0])


def test_the_state_is_the_state_dict_and_is_updated_in_place(make):
    net, optimizer = trained(make)
    assert set(optimizer.state) == set(net.parameters())
    held = [dict(optimizer.state[p]) for p in net.parameters()]
    train(net, optimizer, 5)
    assert_equal(held, list(optimizer.state_dict()["state"].values()))
    assert {int(entry["step"]) for entry in held} == {12}


def test_a_cleared_state_starts_afresh(make):
    net, optimizer = trained(make)
    optimizer.state.clear()
    assert optimizer.state_dict()["state"] == {}
    twin = copy.deepcopy(net)
    assert_equal(train(net, optimizer, 5), train(twin, make(twin.parameters()), 5))


def test_an_edit_of_the_state_counts_whether_it_is_made_in_place_or_not(make):
    def edited(edit):
        net, optimizer = trained(make)
        entry = optimizer.state[net[2].weight]
        name = "whitening.momentum" if make is OURS else "exp_avg"
        entry[name] = edit(entry[name])
        return train(net, optimizer, 5)

    assert_equal(zeroed := edited(torch.Tensor.zero_), edited(torch.zeros_like))
    assert_equal(edited(torch.clone), unbroken(make))
    assert not torch.equal(zeroed, unbroken(make))


def test_one_parameters_state_can_be_reset(make):
    net, optimizer = trained(make)
    del optimizer.state[net[0].weight]
    optimizer.param_groups[0]["lr"] = 0
    backward(net)
    net[0].weight.grad.zero_()
    optimizer.step()
    name = "whitening.momentum" if make is OURS else "exp_avg"
    assert [optimizer.state[net[i].weight][name].any() for i in (0, 2)] == [False, True]


def test_parameters_can_leave_and_join(make):
    net = network()
    train(net, optimizer := make(net[:3].parameters()), 5)
    del optimizer.state[optimizer.param_groups[0]["params"].pop(0)]
    optimizer.add_param_group({"params": net[4].parameters()})
    before = copy.deepcopy(net)
    train(net, optimizer, 5)
    is_still = [*map(torch.equal, net.parameters(), before.parameters())]
    assert is_still == [True, False, False, False, False, False]
    assert len(optimizer.state_dict()["state"]) == 5


def test_a_parameter_without_a_gradient_keeps_its_value_and_its_state(make):
    net, optimizer = trained(make, 5)
    idle = net[0].weight.requires_grad_(False)
    name = "whitening.momentum" if make is OURS else "exp_avg"
    before = idle.clone(), optimizer.state[idle][name].clone()
    train(net, optimizer, 4)
    assert_equal((idle, optimizer.state[idle][name]), before)


def test_a_step_without_any_gradient_changes_nothing(make):
    net, optimizer = trained(make)
    optimizer.step()
    assert_equal(train(net, optimizer, 5), unbroken(make))


def test_a_closure_runs_with_gradients_and_its_loss_is_returned(make):
    optimizer = make((net := network()).parameters())
    with torch.no_grad():
        losses = [optimizer.step(lambda: backward(net)) for _ in range(12)]
    assert_equal((losses[0], weights(net)), (backward(network()), unbroken(make)))


def test_hooks_see_the_state_and_can_replace_it(make):
    net, optimizer = trained(make)
    saved, seen, size = copy.deepcopy(optimizer.state_dict()), [], len(optimizer.state)
    fresh = make(net.parameters())
    fresh.register_load_state_dict_pre_hook(lambda *_: saved)
    fresh.register_load_state_dict_pre_hook(lambda _, given: seen.append(len(given["state"])))
    fresh.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)), prepend=True)
    fresh.register_state_dict_pre_hook(lambda own: seen.append(len(own.state)))
    fresh.register_state_dict_post_hook(lambda _, given: seen.append(len(given["state"])))
    fresh.load_state_dict({})
    fresh.state_dict()
    assert seen == [size] * 4
    for register in (fresh.register_step_pre_hook, fresh.register_step_post_hook):
        register(lambda own, *_: seen.append(int(own.state[net[0].bias]["step"])))
    assert_equal(train(net, fresh, 5), unbroken(make))
    assert seen[4:7] == [7, 8, 8]


def through_file(run):
    torch.save(run, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_file, lambda run: pickle.loads(pickle.dumps(run))]
)
def test_a_copy_goes_on_by_itself(make, duplicate):
    run = trained(make)
    for net, optimizer in (duplicate(run), run):
        assert_equal(train(net, optimizer, 5), unbroken(make))


def test_a_pickle_holds_each_number_once(make):
    layers = nn.ParameterList([torch.ones(32, 32) for _ in range(10)])
    sum(p.sum() for p in layers).backward()
    (optimizer := make(layers.parameters())).step()
    tensors = [a for p in layers for a in (p, *optimizer.state[p].values())]
    assert len(pickle.dumps(optimizer)) < 2 * sum(a.nbytes for a in tensors)


def test_a_state_dict_brings_its_options_and_rewinds_a_run(make):
    net, optimizer = trained(make)
    saved = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
    optimizer.param_groups[0].update(lr=0.5, weight_decay=0)
    train(net, optimizer, 3)
    net.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert_equal(train(net, optimizer, 5), unbroken(make))


def test_a_state_dict_that_does_not_fit_is_refused_and_changes_nothing(make):
    net, optimizer = trained(make)
    other = make([{"params": [p]} for p in network().parameters()])
    with pytest.raises(ValueError, match="number of parameter groups"):
        optimizer.load_state_dict(other.state_dict())
    assert_equal(train(net, optimizer, 5), unbroken(make))


@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_takes_no_step_and_resumes(make, flatten):
    options = checkpoint.StateDictOptions(flatten_optimizer_state_dict=flatten)
    net, optimizer = trained(make)
    saved = copy.deepcopy(checkpoint.get_optimizer_state_dict(net, optimizer, options=options))
    fresh = make((twin := copy.deepcopy(net)).parameters())
    checkpoint.set_optimizer_state_dict(twin, fresh, saved, options=options)
    assert_equal(train(net, optimizer, 5), unbroken(make))
    assert_equal(train(twin, fresh, 5), unbroken(make))


def test_a_compiled_step_trains_alike(make):
    optimizer = make((net := network()).parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    torch.testing.assert_close(train(net, step, 12), unbroken(make))


def test_a_scaler_leaves_out_the_step_that_overflowed(make):
    optimizer, scaler = make((net := network()).parameters()), torch.amp.GradScaler("cpu")
    for step in range(13):
        backward(net)
        for p in net.parameters():
            p.grad = scaler.scale(p.grad * (torch.inf if step == 5 else 1))
        scaler.step(optimizer)
        scaler.update()
    assert_equal(weights(net), unbroken(make))


def test_a_loaded_state_follows_the_dtype_of_the_parameters(make):
    net, optimizer = trained(make)
    net.double()
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(train(net, optimizer, 5), unbroken(make).double(), atol=1e-5, rtol=0)
    assert {a.dtype for a in optimizer.state[net[0].bias].values() if a.ndim} == {torch.float64}


SCHEDULERS = {
    "LambdaLR": lambda o, lr: lr_scheduler.LambdaLR(o, lambda t: t / 12),
    "MultiplicativeLR": lambda o, lr: lr_scheduler.MultiplicativeLR(o, lambda t: 0.9),
    "StepLR": lambda o, lr: lr_scheduler.StepLR(o, 5),
    "MultiStepLR": lambda o, lr: lr_scheduler.MultiStepLR(o, [3, 8]),
    "ConstantLR": lambda o, lr: lr_scheduler.ConstantLR(o),
    "LinearLR": lambda o, lr: lr_scheduler.LinearLR(o),
    "ExponentialLR": lambda o, lr: lr_scheduler.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o, lr: lr_scheduler.PolynomialLR(o, 12),
    "CosineAnnealingLR": lambda o, lr: lr_scheduler.CosineAnnealingLR(o, 12),
    "CosineAnnealingWarmRestarts": lambda o, lr: lr_scheduler.CosineAnnealingWarmRestarts(o, 5),
    "CyclicLR": lambda o, lr: lr_scheduler.CyclicLR(o, lr / 1000, lr, 4),
    "OneCycleLR": lambda o, lr: lr_scheduler.OneCycleLR(o, lr, 13),
    "SWALR": lambda o, lr: swa_utils.SWALR(o, lr / 2),
    "ChainedScheduler": lambda o, lr: lr_scheduler.ChainedScheduler(two_schedulers(o)),
    "SequentialLR": lambda o, lr: lr_scheduler.SequentialLR(o, two_schedulers(o), [4]),
    "ReduceLROnPlateau": lambda o, lr: lr_scheduler.ReduceLROnPlateau(o, patience=3),
}


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_alone_decides_the_decay(make, name):
    """Its run equals one whose options are set by hand, under a scheduler that does nothing."""
    optimizer = make((net := network()).parameters())
    scheduler = SCHEDULERS[name](optimizer, optimizer.defaults["lr"])
    other = make((twin := network()).parameters())
    lr_scheduler.LambdaLR(other, lambda t: 1)
    for _ in range(12):
        given = optimizer.param_groups[0]
        other.param_groups[0] |= {k: given[k] for k in {"lr", "momentum", "betas"} & given.keys()}
        assert_equal(train(net, optimizer, 1), train(twin, other, 1))
        scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert not torch.equal(weights(net), unbroken(make))


def test_the_rate_may_be_a_tensor(make):
    def with_tensor(params):
        return make(params, lr=torch.tensor(make.keywords.get("lr", 1.0)))

    torch.testing.assert_close(unbroken(with_tensor), unbroken(make))


# AdamW has none of what follows.


def test_momentum_is_nesterovs_for_each_group():
    """After the gradients (1, 0) and (0, 1), the look-ahead is a multiple of (β², 1 + β).

    The two are orthogonal, so the second drops none of the momentum.
    """
    momenta = [0.0, 0.5, 0.6, 0.9]
    tensors = [torch.zeros(2) for _ in momenta]
    groups = [{"params": [p], "momentum": m} for p, m in zip(tensors, momenta, strict=True)]
    (steady := torch.zeros(())).grad = torch.tensor(1e3)  # It keeps the gradient's unit fixed.
    optimizer = WhitenedGradient([*groups, {"params": [steady]}])
    for slope in ([1.0, 0.0], [0.0, 1.0]):
        for p in tensors:
            p.grad = torch.tensor(slope)
        before = torch.stack(tensors)
        optimizer.step()
    old, new = (torch.stack(tensors) - before).T
    # The whitening is the same for all groups, so it cancels in a ratio of two of them.
    ratios, expected = old / new, torch.tensor([m**2 / (1 + m) for m in momenta])
    torch.testing.assert_close(ratios / ratios[-1], expected / expected[-1], rtol=1e-3, atol=1e-3)


def test_the_state_follows_a_model_whose_dtypes_change():
    net, optimizer = trained(OURS)
    net[4].double().register_forward_pre_hook(lambda _, given: given[0].double())
    torch.testing.assert_close(train(net, optimizer, 5), unbroken(OURS).double(), atol=1e-5, rtol=0)
    dtypes = [optimizer.state[net[i].bias]["whitening.momentum"].dtype for i in (0, 4)]
    assert dtypes == [torch.float32, torch.float64]


def test_a_diagnostic_that_was_logged_keeps_its_value():
    net, optimizer = trained(OURS)
    log = []
    train(net, optimizer, 3, lambda: log.append(optimizer.relative_step))
    assert len({float(a) for a in log}) == 3


def test_total_steps_is_saved_and_can_be_changed():
    net, optimizer = trained(partial(OURS, total_steps=np.int64(40)))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (unknown := WhitenedGradient(net.parameters())).load_state_dict(saved)
    with pytest.warns(UserWarning, match="`total_steps=40`, which replaces the 33"):
        (rest := WhitenedGradient(net.parameters(), 33)).load_state_dict(saved)
    assert_equal(train(net, rest, 5), unbroken(OURS))
    unknown.add_param_group({"params": [torch.ones(2)]})
    assert [group["total_steps"] for group in unknown.param_groups] == [40, 40]
    unknown.total_steps = 80
    assert [group["total_steps"] for group in unknown.state_dict()["param_groups"]] == [80, 80]
    with pytest.raises(ValueError, match="whole optimizer's"):
        unknown.add_param_group({"params": [torch.ones(2)], "total_steps": 5})


def test_the_first_step_past_total_steps_gives_a_warning():
    net, optimizer = trained(partial(OURS, total_steps=3), 2)
    backward(net)
    net[0].bias.grad[0] = torch.nan
    optimizer.step()  # A skipped step does not count.
    train(net, optimizer, 1)
    with pytest.warns(UserWarning, match="past `total_steps=3`") as said:
        train(net, optimizer, 1)
    assert [warning.filename for warning in said] == [__file__]
    train(net, optimizer, 1)


def test_a_rate_for_adamw_gives_a_warning():
    net = network()
    with pytest.warns(UserWarning, match=r"`lr` is 0\.0003") as said:
        WhitenedGradient(net.parameters(), lr=3e-4)
    assert [warning.filename for warning in said] == [__file__]
    with pytest.warns(UserWarning, match="`lr` is 1e-05"):
        WhitenedGradient([{"params": net[0].weight, "lr": 1e-5}, {"params": net[0].bias}])
    lr_scheduler.OneCycleLR(optimizer := WhitenedGradient(net.parameters()), 3e-3, 10)
    with pytest.warns(UserWarning, match=r"`max_lr` is 0\.003"):
        train(net, optimizer, 1)


def test_bad_input():
    net, optimizer = trained(OURS)
    with pytest.raises(ValueError, match="another optimizer"):
        optimizer.load_state_dict(trained(torch.optim.AdamW)[1].state_dict())
    with pytest.raises(ValueError, match="`momentum` must be in"):
        WhitenedGradient(net.parameters(), momentum=1)
    net[4].bias.data = torch.zeros(3)
    net[4].bias.grad = torch.ones(3)
    with pytest.raises(ValueError, match=r"another shape than \(3,\)"):
        optimizer.step()
