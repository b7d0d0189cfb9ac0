"""What Hugging Face's libraries call their weights, and what a new save means for the old ones.

model.fp16.safetensors                     whole, with a variant
model.fp16-00001-of-00002.safetensors      a shard
model.safetensors.index.fp16.json          the shards' index
"""

import re
from collections.abc import Collection
from typing import NamedTuple

_DIFFUSERS = "diffusion_pytorch_model"
_WEIGHTS = re.compile(
    rf"(?P<stem>model|pytorch_model|adapter_model|{_DIFFUSERS})(?P<variant>\..+?)??"
    r"(?P<shard>-\d{5}-of-\d{5})?(?P<suffix>\.safetensors|\.bin|\.flashpack)"
)
_ANY_SHARD = re.compile(r".*-\d{5}-of-\d{5}(\.safetensors|\.bin)?")


class _Set(NamedTuple):
    stem: str
    variant: str  # with its dot
    suffix: str
    is_sharded: bool

    @property
    def whole(self) -> str:
        return f"{self.stem}{self.variant}{self.suffix}"

    @property
    def index_name(self) -> str:
        return f"{self.stem}{self.suffix}.index{self.variant}.json"


def holds_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def superseded(new: Collection[str], old: Collection[str]) -> list[str]:
    """What the library deletes when it writes `new`. transformers takes other variants' too."""
    found: set[str] = set()
    for each in _sets(new):
        if each.stem == _DIFFUSERS:
            found.update(name for name in old if _sets([name]) == {each._replace(is_sharded=True)})
            found.update({each.index_name}.intersection(() if each.is_sharded else old))
        else:
            shards = filter(_ANY_SHARD.fullmatch, old)
            found.update(name for name in shards if name.startswith(each.stem + each.variant))
    return sorted(found.difference(new))


def left_whole(new: Collection[str], old: Collection[str]) -> list[str]:
    """The single files whose successors are shards. No library deletes them."""
    return sorted({each.whole for each in _sets(new) if each.is_sharded}.intersection(old))


def prefers_whole(name: str) -> bool:
    """Whether its library loads this file although an index is beside it."""
    return not name.startswith(_DIFFUSERS)


def shadowing(new: Collection[str], old: Collection[str]) -> list[str]:
    """The old files that `from_pretrained` takes in place of the new ones."""
    found = set(filter(prefers_whole, left_whole(new, old)))
    for each in _sets(new):
        if each.suffix == ".bin":
            safe = each._replace(stem=each.stem.removeprefix("pytorch_"), suffix=".safetensors")
            found.update({safe.whole, safe.index_name}.intersection(old))
    return sorted(found.difference(new))


def _sets(names: Collection[str]) -> set[_Set]:
    matches = filter(None, map(_WEIGHTS.fullmatch, names))
    return {_Set(m["stem"], m["variant"] or "", m["suffix"], bool(m["shard"])) for m in matches}
