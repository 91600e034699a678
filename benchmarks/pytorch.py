"""The PyTorch optimizer beside its tuned peers, on models from `transformers`."""

import copy
import time
from functools import cache, partial

import numpy as np
import torch
import transformers

from benchmarks.suite import data
from benchmarks.timing import table
from dualflat.torch import WhitenedGradient

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def clock():
    """The time, once the device has done all that it was given."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def scheduled(make):
    """A peer with warm-up and linear decay, as Trainer gives it."""

    def build(model, rate, steps):
        optimizers = make(model, rate)
        schedule = transformers.get_linear_schedule_with_warmup
        return optimizers, [schedule(own, max(steps // 20, 1), steps) for own in optimizers]

    return build


@scheduled
def adamw(model, rate):
    return [torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), weight_decay=0.01, fused=True)]


@scheduled
def muon(model, rate):
    hidden = {p for name, p in model.named_parameters() if p.ndim == 2 and "layers" in name}
    matrices, others = ([p for p in model.parameters() if (p in hidden) == flag] for flag in (1, 0))
    return [
        torch.optim.Muon(matrices, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, rate, (0.9, 0.99), weight_decay=0.01, fused=True),
    ]


def heavyball(name):
    def make(model, rate):
        import heavyball

        heavyball.utils.compile_mode = None  # Compiling takes minutes on a CPU.
        return [getattr(heavyball, name)(model.parameters(), lr=rate)]

    return scheduled(make)


def ours(model, _rate, steps):
    return [WhitenedGradient(model.parameters(), total_steps=steps)], []


def train(model, rows, batch_size, optimizer, rate, steps, seed=0, is_mixed=False):
    """The last held-out loss, the seconds of training, and the size of the state."""
    model, rng = copy.deepcopy(model).to(DEVICE).train(), np.random.default_rng(seed)
    torch.manual_seed(seed)
    order = rng.integers(256, len(rows[0]), (steps, batch_size))
    x, y, order = (torch.as_tensor(a, device=DEVICE).long() for a in (*rows, order))
    (optimizers, schedulers), start = optimizer(model, rate, steps), clock()
    for picks in order:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_mixed):
            loss = model(input_ids=x[picks], labels=y[picks]).loss
        loss.backward()
        if schedulers:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for own in (*optimizers, *schedulers):
            own.step()
        model.zero_grad()
    seconds = clock() - start
    with torch.no_grad():
        parts = zip(x[:256].split(32), y[:256].split(32), strict=True)
        loss = np.mean([model.eval()(input_ids=a, labels=b).loss.item() for a, b in parts])
    states = [
        a for own in optimizers for s in own.state_dict()["state"].values() for a in s.values()
    ]
    entries = sum(a.numel() for a in states if torch.is_tensor(a))
    return float(np.nan_to_num(loss, nan=np.inf)), seconds, entries / model.num_parameters(True)


def best(run, rate):
    """Rates double or halve until the best has a worse one on each side."""
    runs = {}
    while untried := [own for own in (rate, 2 * rate, rate / 2) if own not in runs]:
        runs[untried[0]] = run(untried[0])
        rate = min(runs, key=runs.get)
    return rate, runs[rate]


def llama(seed, peers=None):
    """From scratch, on Shakespeare's characters. Each run decays over its own length."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=data.LETTERS, num_hidden_layers=2, **sizes)
    x = data.passages(b" ".join(data.plays()), 64)[0]
    run = cache(partial(train, transformers.LlamaForCausalLM(config), (x, x), 16))
    rate, (goal, seconds, _) = best(lambda rate: run(adamw, rate, 600), 4e-3)
    rows = [["AdamW", rate, 600, f"{goal:.3f}", f"{seconds:.1f}", 1]]
    peers = peers or {"Muon": muon, "SOAP": heavyball("SOAP"), "KL-Shampoo": heavyball("KLShampoo")}
    for name, optimizer in ({"WhitenedGradient": ours} | peers).items():
        own = 1 if optimizer is ours else best(partial(run, optimizer, steps=200), rate)[0]
        for steps in (200, 250, 300, 400, 600):
            loss, taken, _ = run(optimizer, own, steps=steps)
            if loss <= goal:
                break
        rows.append([name, own, steps, f"{loss:.3f}", f"{taken:.1f}", f"{taken / seconds:.2f}"])
    table("A small Llama, to AdamW's loss", ["", "rate", "steps", "loss", "s", "share"], rows)


def large_llama(seed, steps=200):
    """85 million parameters, in mixed precision, with 16,384 characters a step. It needs a GPU."""
    if DEVICE == "cpu":
        return
    torch.manual_seed(seed)
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
    config = transformers.LlamaConfig(vocab_size=data.LETTERS, num_hidden_layers=12, **sizes)
    x, rows = data.passages(b" ".join(data.plays()), 256)[0], []
    run = partial(train, transformers.LlamaForCausalLM(config), (x, x), 64, is_mixed=True)
    for name, optimizer in {"AdamW": adamw, "Muon": muon, "WhitenedGradient": ours}.items():
        run(optimizer, 1e-4, 3)  # The first steps load kernels.
        torch.cuda.reset_peak_memory_stats()
        full = partial(run, optimizer, steps=steps)
        rate, (loss, seconds, _) = (1, full(1)) if optimizer is ours else best(full, 1e-3)
        peak = torch.cuda.max_memory_allocated() / 1e9
        rows.append([name, rate, f"{loss:.3f}", f"{1e3 * seconds / steps:.0f}", f"{peak:.1f}"])
    table("A large Llama, in equal steps", ["", "rate", "loss", "step (ms)", "peak (GB)"], rows)


def problem(name, length):
    """A language model learns Python's manual. An encoder tells four plays apart."""
    tokenizer, is_causal = transformers.AutoTokenizer.from_pretrained(name), "gpt" in name
    texts = (
        [data.python_manual()] if is_causal else [text[9000:90_000] for text in data.plays()[:4]]
    )
    parts = [np.array(tokenizer(text.decode("latin1"), verbose=False).input_ids) for text in texts]
    parts = [a[: len(a) // length * length].reshape(-1, length) for a in parts]
    x, y = data.shuffled(np.concatenate(parts), np.repeat(range(len(parts)), [*map(len, parts)]))
    if is_causal:
        return transformers.AutoModelForCausalLM.from_pretrained(name), (x, x)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=4)
    return model, (x, y)


FINE_TUNING = {
    "sentence-transformers/all-MiniLM-L6-v2": (16, 60),
    "distilbert/distilbert-base-uncased": (8, 40),
    "distilbert/distilgpt2": (4, 30),
}
"""The rows of 32 tokens in a step, and the steps."""


def fine_tuning(seed, names=FINE_TUNING):
    rows = []
    for name in names:
        torch.manual_seed(seed)
        (batch_size, steps), (model, examples) = FINE_TUNING[name], problem(name, 32)
        run = partial(train, model, examples, batch_size, steps=steps, seed=seed)
        rate, (theirs, _, _) = best(partial(run, adamw), 2e-4)
        loss, _, state = run(ours, 1)
        rows.append([name, steps, rate, f"{theirs:.3f}", f"{loss:.3f}", f"{state:.1f}"])
    header = ["", "steps", "AdamW's rate", "its loss", "ours", "state/parameters"]
    table("Fine-tuning", header, rows)


def milliseconds(optimizer, steps=20):
    """The mean cost of a step, over as many as hold one renewal of the eigenvectors."""
    for _ in range(5):
        optimizer.step()
    start = clock()
    for _ in range(steps):
        optimizer.step()
    return f"{1e3 * (clock() - start) / steps:.1f}"


def step_by_width(_seed):
    """The optimizer's step alone, on the four matrices of each of a transformer's blocks."""
    rows = []
    for width, blocks in [(64, 4), (384, 2), (1024, 1)]:
        shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
        matrices = [0.02 * torch.randn(shape, device=DEVICE) for shape in shapes * blocks]
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        costs = [milliseconds(make(matrices)) for make in (torch.optim.Muon, WhitenedGradient)]
        torch.set_float32_matmul_precision("medium")
        rows.append([width, blocks, *costs, milliseconds(WhitenedGradient(matrices))])
        torch.set_float32_matmul_precision("highest")
    table("A step, in ms", ["width", "blocks", "Muon", "ours", "ours, medium precision"], rows)


def step_cost(_seed):
    """With 2,048 tokens a step, over 20 steps that hold one renewal of the eigenvectors."""
    model, (x, y) = problem("distilbert/distilbert-base-uncased", 32)
    model, (x, y) = model.to(DEVICE), (torch.as_tensor(a[:64]).long().to(DEVICE) for a in (x, y))
    for _ in range(2):  # The first pass loads kernels.
        model.zero_grad()
        start = clock()
        model(input_ids=x, labels=y).loss.backward()
    passes, rows = clock() - start, []
    for name, make in {"AdamW": adamw, "WhitenedGradient": ours}.items():
        ((optimizer,), _), times = make(model, 1e-5, 100), []
        for _ in range(25):
            start = clock()
            optimizer.step()
            times.append(clock() - start)
        rows.append([name, f"{passes:.3g}", f"{np.mean(times[5:]):.3g}"])
    table("A step of distilbert", ["", "forward and backward (s)", "optimizer (s)"], rows)


BENCHMARKS = [llama, large_llama, fine_tuning, step_by_width, step_cost]
