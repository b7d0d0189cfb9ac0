"""The random state with which Hugging Face's Trainer takes up its data after a resume.

The Trainer restores the generators only after it has fetched the first batches. A sampler that
draws from them (group_by_length) then has another order, and a collator (masked words) and the
dropout after it other numbers. Accelerate's loader also works one batch ahead. So a checkpoint gets
two more states: that of the epoch's first fetch, and that of the latest one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from suresave.frameworks.transformers.checkpoints import NOTE
from suresave.protection.pretrained_saves import replaced
from suresave.tensors import random_state

State = dict[str, Any]

CALLS_FOR_TRAINER = True  # so its torch.save is protected, and its torch.load checked


class DataOrder:
    def __init__(self) -> None:
        self._states: dict[str, State] = {}
        self._batches: Iterator[Any] | None = None
        self._again: list[str] = []  # the states under which batches are fetched once more

    def save(self, stock: Callable[[str], None], folder: str) -> None:
        """Into the Trainer's own file for this rank, whose other keys it ignores."""
        save, states = torch.save, {name: _plain(each) for name, each in self._states.items()}

        def with_note(value: Any, *args: Any, **kwargs: Any) -> None:
            save({**value, NOTE: states} if _is_random_state(value) else value, *args, **kwargs)

        with replaced(torch, "save", with_note):
            stock(folder)

    def load(self, stock: Callable[[str], None], folder: str) -> None:
        load = torch.load

        def reading_note(*args: Any, **kwargs: Any) -> Any:
            if _is_random_state(value := load(*args, **kwargs)):
                self._states = dict(value.get(NOTE, {}))
            return value

        with replaced(torch, "load", reading_note):
            stock(folder)

    def skip(self, stock: Callable[[Any, int], Any], loader: Any, count: int) -> Any:
        """In place of `skip_first_batches`. The last two of them are left to `follow`."""
        self._again = ["first", "latest"][:count]
        return stock(loader, count - len(self._again))

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For each optimizer step, around the epoch's iterator."""
        is_first, self._batches = batches is not self._batches, batches
        if self._again:
            is_first, resumed = False, random_state.peek()
            while self._again:
                if state := self._states.get(self._again.pop(0)):
                    random_state.restore_host(state)
                next(batches, None)
            random_state.restore(resumed)
        while True:
            self._states["latest"] = random_state.peek()
            if is_first:
                is_first, self._states["first"] = False, self._states["latest"]
            try:
                yield next(batches)
            except StopIteration:
                return


def _is_random_state(value: object) -> bool:
    return isinstance(value, dict) and {"python", "cpu"} <= value.keys()


def _plain(state: State) -> State:
    """What `weights_only` loads. Loaders draw on the host."""
    plain = {"python": state["python"], "torch": state["torch"]}
    if (numpy := state.get("numpy")) and numpy["bit_generator"] == "MT19937":
        key = [int(word) for word in numpy["state"]["key"]]
        plain["numpy"] = {**numpy, "state": {**numpy["state"], "key": key}}
    return plain
