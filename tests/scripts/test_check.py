"""What `check` finds in plain PyTorch scripts. Each starts with `harness.PRELUDE`."""

import pytest
import torch
from harness import check, execute, kinds, marked, write
from toy import flat

WRONG = {
    ("no-effect", "before backward"): """
        for x in batches():
            optimizer.zero_grad()
            loss = loss_of(model, x)
            clip_grad_norm_(model.parameters(), 1.0)  # here
            loss.backward()
            optimizer.step()
    """,
    ("no-effect", "on kept zeros, beside a right clip"): """
        for x in batches():
            optimizer.zero_grad(set_to_none=False)
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)  # here
            loss_of(model, x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
    """,
    ("no-effect", "after the step"): """
        def update(x):
            model.zero_grad()
            loss_of(model, x).backward()
            optimizer.step()
            gradclip.torch.clip_grad_norm_(model, 1.0)  # here
        list(map(update, batches()))
    """,
    ("no-effect", "in a hook after the step"): """
        def hook(*_):
            clip_grad_norm_(model.parameters(), 1.0)  # here
        optimizer.register_step_post_hook(hook)
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward(); optimizer.step()
    """,
    ("no-effect", "a generator that the first step spends"): """
        params = filter(lambda p: p.requires_grad, model.parameters())
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(params, 1.0)  # here
            optimizer.step()
    """,
    ("no-effect", "a generator that the optimizer spends"): """
        params = model.parameters()
        optimizer = torch.optim.Adam(params)
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            torch.nn.utils.clip_grad.clip_grad_norm_(parameters=params, max_norm=1)  # here
            optimizer.step()
    """,
    ("no-effect", "gradients for parameters"): """
        for x in batches():
            grads = torch.autograd.grad(loss_of(model, x), list(model.parameters()))
            clip_grad_norm_(grads, 1.0)  # here
            for param, grad in zip(model.parameters(), grads):
                param.grad = grad
            optimizer.step()
    """,
    ("no-effect", "a teacher that has gradients"): """
        teacher = network(1)
        for x in batches():
            optimizer.zero_grad()
            (model(x) - teacher(x)).square().sum().backward()
            clip_grad_norm_(teacher.parameters(), 1.0)  # here
            optimizer.step()
    """,
    ("no-effect", "a GAN's other half"): """
        critic = nn.Linear(1, 1)
        other = torch.optim.SGD(critic.parameters(), lr=0.01)
        for x in batches():
            other.zero_grad(); critic(model(x).detach()).square().sum().backward()
            clip_grad_norm_(critic.parameters(), 5.0)
            other.step()
            optimizer.zero_grad(); critic(model(x)).sum().backward()
            clip_grad_norm_(critic.parameters(), 5.0)  # here
            optimizer.step()
    """,
    ("no-effect", "by hand, after the step"): """
        for x in batches():
            optimizer.zero_grad()
            loss_of(model, x).backward()  # here
            optimizer.step()
            clip_by_hand(model.parameters(), 1.0)
    """,
    ("no-effect", "a frozen copy"): """
        average = network().requires_grad_(False)
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(average.parameters(), 1.0)  # here
            optimizer.step()
    """,
    ("no-effect", "a Clipper after the step"): """
        clipper = gradclip.torch.Clipper(model, gradclip.ZClip())
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward(); optimizer.step()
            clipper.clip()  # here
    """,
    ("before-unscale", "a scaler"): """
        scaler = GradScaler("cpu")
        for x in batches():
            optimizer.zero_grad()
            scaler.scale(loss_of(model, x)).backward()
            clip_grad_norm_(model.parameters(), 1.0)  # here
            scaler.step(optimizer); scaler.update(); scaler.get_scale()
    """,
    ("before-unscale", "a fused optimizer"): """
        scaler = GradScaler("cpu", 8.0)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for x in batches():
            scaler.scale(loss_of(model, x)).backward()
            clip_grad_value_(model.parameters(), 1.0)  # here
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    """,
    ("before-unscale", "only the first optimizer is unscaled"): """
        scaler = GradScaler("cpu")
        first, second = (torch.optim.SGD(x.parameters(), lr=0.01) for x in model[::2])
        for x in batches():
            model.zero_grad(); scaler.scale(loss_of(model, x)).backward()
            scaler.unscale_(first)
            clip_grad_norm_(model.parameters(), 1.0)  # here
            scaler.step(first); scaler.step(second); scaler.update()
    """,
    ("before-unscale", "a scale by hand"): """
        for x in batches():
            optimizer.zero_grad()
            (1024 * loss_of(model, x)).backward()
            total = get_total_norm([p.grad for p in model.parameters()])
            clip_grads_with_norm_(model.parameters(), 1.0, total)  # here
            for param in model.parameters():
                param.grad /= 1024
            optimizer.step()
    """,
    ("before-unscale", "a clip by hand"): """
        scaler = GradScaler("cpu")
        for x in batches():
            optimizer.zero_grad()
            scaler.scale(loss_of(model, x)).backward()  # here
            clip_by_hand(model.parameters(), 2.0)
            scaler.unscale_(optimizer); scaler.step(optimizer); scaler.update()
    """,
    ("each-micro-batch", "a counter"): """
        for i, x in enumerate(batches()):
            (loss_of(model, x) / 3).backward()
            clip_grad_norm_(model.parameters(), 1.0)  # here
            if i % 3 == 2:
                optimizer.step(); optimizer.zero_grad()
    """,
    ("each-micro-batch", "a closure"): """
        def closure():
            optimizer.zero_grad()
            for part in x.chunk(2):
                loss_of(model, part).backward()
                clip_grad_value_(model.parameters(), 100.0)  # here
        for x in batches():
            optimizer.step(closure)
    """,
    ("each-micro-batch", "two losses"): """
        for x in batches():
            optimizer.zero_grad()
            loss_of(model, x).backward()
            gradclip.torch.clip_grad_norm_(model.parameters(), 1.0)  # here
            torch.autograd.backward([model(x).abs().sum()])
            optimizer.step()
    """,
    ("each-micro-batch", "a clip by hand"): """
        for x in batches():
            optimizer.zero_grad()
            for part in x.chunk(2):
                loss_of(model, part).backward()  # here
                clip_by_hand(model.parameters(), 0.5)
            optimizer.step()
    """,
    ("clipped-twice", "two calls"): """
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), 5.0)
            clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)  # here
            optimizer.step()
    """,
    ("clipped-twice", "one line, twice"): """
        def clip():
            clip_grad_value_(model.parameters(), 3.0)  # here
        optimizer.register_step_pre_hook(lambda *_: clip())
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward(); clip(); optimizer.step()
    """,
    ("clipped-twice", "beside attach"): """
        gradclip.torch.attach(optimizer, "GlobalNorm(1.0)", model=model)  # here
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
    """,
    ("zeroed", "a limit of 0"): """
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), 0)  # here
            optimizer.step()
    """,
    ("zeroed", "an overflow, once"): """
        for i, x in enumerate(batches()):
            optimizer.zero_grad(); (loss_of(model, x) * (1e20 if i == 4 else 1)).backward()
            clip_grad_norm_(model.parameters(), 8.0)  # here
            optimizer.step()
    """,
    ("zeroed", "by value"): """
        for x in batches():
            model.zero_grad(); loss_of(model, x).backward()
            clip_grad_value_(list(model.parameters()), 0.0)  # here
            optimizer.step()
    """,
    ("nan-in-weights", "a batch"): """
        for i, x in enumerate(batches()):
            optimizer.zero_grad(); loss_of(model, x * (math.nan if i == 3 else 1)).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()  # here
    """,
    ("nan-in-weights", "Adam in float16"): """
        optimizer = torch.optim.Adam(model.half().parameters())
        for x in batches():
            optimizer.zero_grad(); (loss_of(model, x.half()) * 1e-4).backward()
            optimizer.step()  # here
    """,
    ("nan-in-weights", "a closure"): """
        for x in batches():
            optimizer.zero_grad()
            optimizer.step(lambda: (model(x) * 0).sqrt().sum().backward())  # here
    """,
}

LOOP = """
    for i, x in enumerate(batches()):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        {}
        optimizer.step()
"""
NOTED = {
    ("never-clipped", "no clip"): LOOP.format("pass"),
    ("never-clipped", "only a measure"): LOOP.format(
        "clip_grad_norm_(model.parameters(), math.inf)"
    ),
    ("never-clipped", "an average"): LOOP.format(
        "[p.grad.div_(7 + i) for p in model.parameters()]"
    ),
    ("never-clipped", "a mask"): LOOP.format("model.body.weight.grad[0] = 0"),
    ("never-clipped", "a guard"): "    gradclip.torch.attach(optimizer, [])" + LOOP.format("pass"),
    ("partly-clipped", "one layer"): LOOP.format("clip_grad_norm_(model.body.parameters(), 8.0)"),
    ("partly-clipped", "one tensor"): LOOP.format("clip_grad_value_(model.body.weight, 5.0)"),
    ("partly-clipped", "a rule with only="): (
        "    gradclip.torch.attach(optimizer, gradclip.Value(3, only='body.*'), model=model)"
        + LOOP.format("pass")
    ),
    ("partly-clipped", "a second optimizer"): """
        optimizer, other = (torch.optim.SGD(x.parameters(), lr=0.01) for x in model[::2])
        gradclip.torch.attach(optimizer, gradclip.GlobalNorm(8.0))
        for x in batches():
            model.zero_grad(); loss_of(model, x).backward(); optimizer.step(); other.step()
    """,
    ("always-clipped", "torch's"): LOOP.format("clip_grad_norm_(model.parameters(), 0.1)"),
    ("always-clipped", "by hand"): LOOP.format("clip_by_hand(model.parameters(), 0.1)"),
    ("always-clipped", "attach"): "    gradclip.torch.attach(optimizer, 'GlobalNorm(0.1)')"
    + LOOP.format("pass"),
}

CLIP = "clip_grad_norm_(model.parameters(), 8.0)"
RIGHT = {
    "plain": LOOP.format(CLIP),
    "by hand": LOOP.format("clip_by_hand(model.parameters(), 8.0)"),
    "clamped by hand": LOOP.format("[p.grad.clamp_(-5, 5) for p in model.parameters()]"),
    "each tensor by hand": LOOP.format("[clip_by_hand([p], 5.0) for p in model.parameters()]"),
    "each layer": LOOP.format("[clip_grad_norm_(x.parameters(), 5.0) for x in model.children()]"),
    "each layer, then all": LOOP.format(
        f"[clip_grad_norm_(x.parameters(), 7.0) for x in model]; {CLIP}"
    ),
    "value and norm": LOOP.format(f"clip_grad_value_(model.parameters(), 5.0); {CLIP}"),
    "two orders": LOOP.format(f"clip_grad_norm_(model.parameters(), 5.0, 'inf'); {CLIP}"),
    "measures": LOOP.format(
        f"{CLIP.replace('8.0', '1e9')}; {CLIP}; {CLIP.replace('8.0', 'math.inf')}"
    ),
    "a far higher limit, to measure": LOOP.format(f"{CLIP.replace('8.0', '1e4')}; {CLIP}"),
    "a mask": LOOP.format(f"model.body.weight.grad[:3] = 0; {CLIP}"),
    "combined optimizers": """
        both = torch.optim.SGD(model.body.parameters()), torch.optim.Adam(model.head.parameters())
        optimizer = gradclip.torch.combine(*both)
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
    """,
    "an inner step by hand, on a copy": """
        for x in batches():
            inner = network()
            loss_of(inner, x).backward()
            clip_grad_norm_(inner.parameters(), 1.0)
            for param in inner.parameters():
                param.data.sub_(param.grad, alpha=0.01)
            optimizer.zero_grad(); loss_of(model, x + inner(x).detach()).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
    """,
    "noise after": LOOP.format(
        f"{CLIP}; [p.grad.add_(torch.randn_like(p)) for p in model.parameters()]"
    ),
    "a Clipper": "    clipper = gradclip.torch.Clipper(model, 'GlobalNorm(8)')"
    + LOOP.format("clipper.clip()"),
    "attach beside a value clip": "    gradclip.torch.attach(optimizer, 'GlobalNorm(8)')"
    + LOOP.format("clip_grad_value_(model.parameters(), 5.0)"),
    "a hook": "    [p.register_hook(lambda g: g.clamp(-1, 1)) for p in model.parameters()]"
    + LOOP.format("pass"),
    "Nesterov, which writes to the gradients": (
        "    optimizer = torch.optim.SGD(model.parameters(), 1e-3, .9, nesterov=True, foreach=True)"
        + LOOP.format(CLIP)
    ),
    "a measure after the step": """
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
            clip_grad_norm_(model.parameters(), float("inf"))
    """,
    "accumulation, with nothing left to flush": """
        for i, x in enumerate(batches()):
            loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), math.inf)
            if i % 3 == 2:
                for param in model.parameters():
                    param.grad /= 3
                clip_grad_norm_(model.parameters(), 8.0)
                optimizer.step(); optimizer.zero_grad(set_to_none=False)
        clip_grad_norm_(model.parameters(), 8.0)
        optimizer.step()
    """,
    "a closure that is called many times": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, x); loss.backward()
            clip_grad_norm_(model.parameters(), 8.0)
            return loss
        for x in batches(6):
            optimizer.step(closure)
    """,
    "by hand in a closure": """
        def closure():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_by_hand(model.parameters(), 8.0)
        for x in batches():
            optimizer.step(closure=closure)
    """,
    "a GAN": """
        critic = nn.Linear(1, 1)
        other = torch.optim.Adam(critic.parameters())
        for x in batches():
            other.zero_grad()
            critic(x[:, :1]).mean().backward(); (-critic(model(x)).mean()).backward()
            clip_grad_norm_(critic.parameters(), 8.0)
            other.step()
            optimizer.zero_grad(); critic(model(x)).mean().backward()
            clip_grad_norm_([*model.parameters(), *critic.parameters()], 8.0)
            optimizer.step()
    """,
    "one clip for two optimizers": """
        both = [torch.optim.SGD(x.parameters(), lr=0.01) for x in model[::2]]
        for x in batches():
            model.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            both[0].step(); both[1].step()
    """,
    "tied weights, for each layer": """
        model = nn.Sequential(*(nn.Linear(4, n, bias=False) for n in (4, 4, 1)))
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            for layer in model:
                clip_grad_norm_(layer.parameters(), 5.0)
            optimizer.step()
    """,
    "an expert that is often idle": """
        expert = nn.Linear(4, 1)
        optimizer.add_param_group({"params": expert.parameters()})
        for i, x in enumerate(batches()):
            optimizer.zero_grad(); loss_of(expert if i % 5 == 4 else model, x).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            clip_grad_norm_(expert.parameters(), 8.0)
            optimizer.step()
    """,
    **{
        f"a scaler's overflow, fused={fused}": f"""
        scaler = GradScaler("cpu", 2.0**126)
        optimizer = torch.optim.Adam(model.parameters(), fused={fused})
        for x in batches(20):
            optimizer.zero_grad(); scaler.scale(loss_of(model, x)).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 8.0)
            scaler.step(optimizer); scaler.update()
        assert scaler.get_scale() < 2.0**126
        """
        for fused in (False, True)
    },
    "attach, with a scaler and a fused optimizer": """
        scaler, optimizer = GradScaler("cpu"), torch.optim.Adam(model.parameters(), fused=True)
        gradclip.torch.attach(optimizer, "GlobalNorm(8)")
        for x in batches():
            optimizer.zero_grad(); scaler.scale(loss_of(model, x)).backward()
            scaler.step(optimizer); scaler.update()
    """,
    "a limit that allows for the scale": """
        scaler = GradScaler("cpu")
        for x in batches():
            optimizer.zero_grad(); scaler.scale(loss_of(model, x)).backward()
            clip_grad_norm_(model.parameters(), 8 * scaler.get_scale())
            scaler.step(optimizer); scaler.update()
    """,
    "a scaler that is off": """
        scaler = GradScaler("cpu", enabled=False)
        for x in batches():
            optimizer.zero_grad(); scaler.scale(loss_of(model, x)).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            scaler.unscale_(optimizer); scaler.step(optimizer); scaler.update()
    """,
    "a NaN that the script skips": """
        for i, x in enumerate(batches()):
            optimizer.zero_grad(); loss_of(model, x * (math.nan if i % 4 == 0 else 1)).backward()
            if clip_grad_norm_(model.parameters(), 8.0).isfinite():
                optimizer.step()
    """,
    "a NaN that attach skips": """
        gradclip.torch.attach(optimizer, "GlobalNorm(8)")
        for i, x in enumerate(batches()):
            optimizer.zero_grad(); loss_of(model, x * (math.nan if i == 3 else 1)).backward()
            optimizer.step()
    """,
    "SAM": """
        optimizer = Sam(model.parameters(), lr=0.01)
        for x in batches():
            loss_of(model, x).backward(); clip_grad_norm_(model.parameters(), 8.0)
            optimizer.first_step()
            loss_of(model, x).backward(); clip_grad_norm_(model.parameters(), 8.0)
            optimizer.second_step()
    """,
    "master weights": """
        masters = [p.detach().float().requires_grad_() for p in model.bfloat16().parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.01)
        for x in batches():
            model.zero_grad(); loss_of(model, x.bfloat16()).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            for master, param in zip(masters, model.parameters()):
                master.grad = param.grad.float()
            optimizer.step()
    """,
    "each example, summed by hand": """
        for x in batches(4):
            sums = [0] * 4
            for example in x.split(1):
                optimizer.zero_grad(); loss_of(model, example).backward()
                clip_grad_norm_(model.parameters(), 8.0)
                sums = [total + p.grad for total, p in zip(sums, model.parameters())]
            for total, param in zip(sums, model.parameters()):
                param.grad = total / 6
            optimizer.step()
    """,
    "assigned gradients": """
        for x in batches():
            grads = torch.autograd.grad(loss_of(model, x), list(model.parameters()))
            for param, grad in zip(model.parameters(), grads):
                param.grad = grad
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
    """,
    "each example": """
        per_example = gradclip.torch.PerExample(model, 1.0)
        for x in batches():
            optimizer.zero_grad(); per_example.backward(model(x)[:, 0].square()); optimizer.step()
    """,
    "a frozen layer": """
        model.body.requires_grad_(False)
        for x in batches():
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.body.parameters(), 8.0)
            clip_grad_norm_(model.head.parameters(), 8.0)
            optimizer.step()
    """,
    "a compiled step": """
        @torch.compile(backend="eager")
        def step(x):
            optimizer.zero_grad(); loss_of(model, x).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
        list(map(step, batches()))
    """,
    "a checkpointed block": """
        from torch.utils.checkpoint import checkpoint
        for x in batches():
            optimizer.zero_grad()
            checkpoint(loss_of, model, x.requires_grad_(), use_reentrant=True).backward()
            clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
    """,
    "steps inside backward": """
        own = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}
        def hook(param):
            clip_grad_norm_(param, 5.0); own[param].step(); own[param].zero_grad()
        for param in own:
            param.register_post_accumulate_grad_hook(hook)
        for x in batches():
            loss_of(model, x).backward()
    """,
    "sparse gradients": """
        model = nn.Embedding(9, 3, sparse=True)
        optimizer = torch.optim.SparseAdam(model.parameters())
        for i in range(6):
            optimizer.zero_grad(); (model(torch.tensor([i, i, 8])).sum() * i).backward()
            gradclip.torch.clip_grad_norm_(model.parameters(), 8.0)
            optimizer.step()
    """,
}


@pytest.mark.parametrize("case", WRONG, ids=": ".join)
def test_a_fault_is_found_on_its_line(case, tmp_path):
    path = write(tmp_path, WRONG[case])
    faults = check(path)["faults"]
    assert [(x["kind"], x["location"]) for x in faults] == [(case[0], marked(path))]


@pytest.mark.parametrize("case", NOTED, ids=": ".join)
def test_a_note_is_no_fault(case, tmp_path):
    found = check(write(tmp_path, NOTED[case]))
    assert (kinds(found["faults"]), kinds(found["notes"])) == ([], [case[0]])
    if case[0] == "partly-clipped":
        message = found["notes"][0]["message"]
        assert "head.weight, head.bias" in message and "body.weight" not in message


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_script_passes_and_keeps_its_bits(case, tmp_path):
    path = write(tmp_path, RIGHT[case])
    found = check(path)
    assert (found["faults"], found["notes"]) == ([], []) and found["clips"]
    watched, plain = found["globals"]["model"], execute(path)["model"]
    assert torch.equal(flat(watched.parameters()), flat(plain.parameters()))


CONSTANT = """
    weight = nn.Parameter(torch.zeros(2))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), GradScaler("cpu", 1024.0)
    for i in range(8):
        optimizer.zero_grad()
        loss = weight @ torch.tensor([12.0, 35.0]) * (1 if i % 2 else 0.01)
        {}
"""


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (
            "clip_grad_norm_(weight, 1.0); loss.backward(); optimizer.step()",
            "The limit was 1, and the step applied 37.",
        ),
        (
            "scaler.scale(loss).backward(); clip_grad_norm_(weight, 1.0); scaler.step(optimizer); "
            "scaler.update()",
            "scale of 1,024. The limit was 1 and the true norm 37, but the step applied 0.000977.",
        ),
        (
            "loss.backward(); clip_grad_norm_(weight, 2.0); optimizer.step()",
            "The limit is 2. The true norm ran from 0.37 to 37, and the clip acted in 4 of 8 calls",
        ),
    ],
)
def test_the_evidence(step, said, tmp_path):
    found = check(write(tmp_path, CONSTANT.format(step)))
    assert said in (found["faults"] or found["clips"])[0]["message"]


def test_the_last_step_is_watched_to_its_end(tmp_path):
    found = check(write(tmp_path, WRONG["no-effect", "after the step"]), steps=1)
    assert (found["steps"], kinds(found["faults"]), found["globals"]) == (1, ["no-effect"], None)


def test_a_wrapper_and_its_inner_optimizer_take_one_step(tmp_path):
    source = """
    class Counting(torch.optim.SGD):
        def step(self):
            super().step()
    optimizer = Counting(model.parameters(), lr=0.01)"""
    found = check(write(tmp_path, source + LOOP.format(CLIP)))
    assert (found["steps"], found["faults"], found["notes"]) == (12, [], [])
