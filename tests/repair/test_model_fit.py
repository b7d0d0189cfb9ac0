import pytest

from suresave.repair.model_fit import misfits


def model(layers=2, width=4, prefix=""):
    shapes = {"embed.weight": (9, width), "head.weight": (9, width), "cache": (layers,)}
    shapes |= {f"layers.{n}.attn.q.weight": (width, width) for n in range(layers)}
    return {prefix + key: shape for key, shape in shapes.items()}


LORA = {"layers.0.attn.q.lora_A.weight": (2, 4)}
FITTING = {
    "a prefix there": (model(prefix="state_dict.module."), model()),
    "a prefix here": (model(), model(prefix="_orig_mod.net.")),
    "a tied weight left out": ({k: v for k, v in model().items() if "head" not in k}, model()),
    "a buffer that grows": (model() | {"cache": (99,)}, model()),
    "an adapter": (LORA, model() | {"layers.0.attn.q.lora_A.default.weight": (2, 4)}),
    "renamed modules": (model(prefix="lm.model."), model(prefix="model.lm.")),
    "pieces here": (model(), dict.fromkeys(model(), (0,))),
    "nothing to compare": ({}, model()),
}


@pytest.mark.parametrize(("saved", "running"), FITTING.values(), ids=FITTING)
def test_what_a_trainer_does_to_its_own_model_is_no_misfit(saved, running):
    assert misfits(saved, running) == []


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (
            model(width=8, prefix="state_dict."),
            "4 of 4 weights: embed.weight ([9, 8] there, [9, 4]",
        ),
        (model(layers=3), "layers has 3 layers there, and 2 here."),
        (model(layers=1), "layers has 1 layer there, and 2 here."),
        ({"conv.weight": (3, 3)}, "the model has 0: it holds conv.weight, and the model embed"),
        (
            {"head.weight": (9, 4), "a.bias": (1,), "b.bias": (1,)},
            "Of its 3 weights, the model has 1:",
        ),
    ],
)
def test_another_model_is_told_with_the_numbers(saved, words):
    (found,) = misfits(saved, model())
    assert words in found
