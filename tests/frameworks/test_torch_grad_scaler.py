import re

import pytest
import torch

from tests import rigs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a CPU scaler"),
]

SOURCE = """
    import pickle
    import sys
    import torch

    def train(name, overflows, fused=False, compiled=False, enabled=True):
        print("===", name, file=sys.stderr, flush=True)
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.Adam([weight], fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32, enabled=enabled)

        def update(loss):
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        update = torch.compile(update, backend="eager") if compiled else update
        for step in range(1, 301):
            optimizer.zero_grad()
            update(weight.sum() * (float("inf") if overflows(step) else 1.0))
        pickle.dumps(scaler)

    train("always", lambda step: True)
    train("fused", lambda step: step > 30, fused=True)
    train("later", lambda step: step > 150)
    train("compiled", lambda step: step > 75, compiled=True)
    train("warm_up", lambda step: step <= 32)
    train("now_and_then", lambda step: step % 10 == 0)
    train("disabled", lambda step: True, enabled=False)
"""


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    output = rigs.run_protected(tmp_path_factory.mktemp("scaler"), SOURCE).stderr
    _, *parts = re.split(r"(?m)^=== (\w+)$", output)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize(
    ("name", "first_skip"), [("always", 1), ("fused", 31), ("later", 151), ("compiled", 76)]
)
def test_a_plain_loop_is_told_of_skipped_updates_once_within_100_steps(said, name, first_skip):
    (step,) = re.findall(r"Step (\d+): \d+ of the last 50 updates were skipped", said[name])
    assert first_skip < int(step) < first_skip + 100


@pytest.mark.parametrize("name", ["warm_up", "now_and_then", "disabled"])
def test_a_healthy_scaler_passes_without_a_word(said, name):
    assert "skipped" not in said[name].lower()
