"""Stopping, saving by the clock and resuming, for the runners of mmengine and mmcv.

A checkpoint between the trainer's own is called `iter_N.pth`, and has a mark in its `meta`. It is
deleted once a later checkpoint is on the disk.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from suresave import events
from suresave.formats.checkpoint import Checkpoint
from suresave.protection import auto_resume, pending, stopping
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.storage import folders, targets

MARK_KEY = "suresave"
# It names the file, as mmcv copies the `meta` that it has resumed from into later checkpoints.
_MARK = "extra checkpoint {name} in epoch {epoch};"
_HEAD_BYTES = 4096

_current: "Training | None" = None


class Training(ABC):
    """One call of a runner's `train` or `run`, on every rank."""

    def __init__(
        self, run: Run, runner: Any, hook: Any, template: str, *, counts_epochs: bool
    ) -> None:
        """`hook` is its CheckpointHook, which numbers the files of `template` by epoch or not."""
        self.run, self.runner, self.hook = run, runner, hook
        self._template, self._counts_epochs = template, counts_epochs
        self._extra_template = "iter_{}.pth" if counts_epochs else template
        if counts_epochs and template == self._extra_template:
            self._extra_template = "step_{}.pth"
        self.folder = _folder_of(hook, runner)
        self.is_local = not targets.is_url(self.folder)
        self.asked_for: str | None = None  # by the script, which will ask for it again
        self.began_at = 0  # the iteration that it has resumed at
        self._extras: list[str] | None = None
        self._was_finite = True
        self._saved_at: int | None = None

    @abstractmethod
    def epoch_length(self) -> int: ...

    @abstractmethod
    def accumulation(self) -> list[int]:
        """For each optimizer, the iterations in one of its steps."""

    @abstractmethod
    def write(self, name: str, meta: dict[str, Any]) -> None:
        """On rank 0, at the end of an iteration: the checkpoint, and then the pointer to it."""

    def lacks(self, path: str) -> str | None:
        return None

    @contextmanager
    def going_on(self) -> Iterator[None]:
        global _current
        outer = _current
        with stopping.training(self.run, can_save=True) as self._loop:
            _current = self
            try:
                yield
            finally:
                _current = outer

    # Resuming

    def choose(self) -> str | None:
        if not self.run.settings.resume:
            return None
        if not self.is_local:
            words = "--resume cannot look into the trainer's out_dir, as that is a URL."
            events.warning("remark", words, once="resume from a URL")
            return None
        return auto_resume.choose(
            self.run,
            self.folder,
            candidates=self._candidates,
            shapes=self._shapes,
            lacks=self.lacks,
        )

    def iterations_in(self, path: str) -> int | None:
        """By its name, if that counts them. None where the resume is all the script's own."""
        path = os.path.realpath(path)
        if self.run.settings.resume or _epoch_of_extra(path) is not None:
            return _number_in(os.path.basename(path), self._extra_template)
        return None

    def batches_done(self, path: str | None) -> int:
        """Of the epoch that a resume from `path` begins anew."""
        if path is None or self.iterations_in(path) != self.runner.iter:
            return 0
        done: int = self.runner.iter - self.runner.epoch * self.epoch_length()
        return done if 0 < done <= self.epoch_length() else 0

    def skip(self, owner: Any, count: int) -> None:
        """Its next calls of `run_iter` do nothing. The batches are still loaded, in their order."""

        def run_iter(*args: Any, **kwargs: Any) -> None:
            nonlocal count
            if kwargs.get("train_mode") is False:  # mmcv's validation
                return stock(*args, **kwargs)  # type: ignore[no-any-return]
            if self._loop.after_step() == "stop":
                self._loop.stop(None, None)
            if not (count := count - 1):
                del owner.run_iter
                self._loop.saved()
            return None

        if count:
            words = f"Skipping the batches of this epoch that are trained already ({count:,})."
            events.info("remark", words, once=f"skipping to {self.runner.iter}")
            stock, owner.run_iter = owner.run_iter, run_iter

    def _candidates(self) -> list[Checkpoint]:
        """Not any file there: people also keep pretrained weights in that folder."""
        found, best = [], []
        for name in folders.names_in(self.folder):
            path = os.path.join(self.folder, name)
            if self._counts_epochs and (epoch := _number_in(name, self._template)) is not None:
                found.append(((epoch, 0), Checkpoint(path, epoch * self.epoch_length())))
            elif (step := _number_in(name, self._extra_template)) is not None:
                found.append(((self._epoch_of(path, step), step), Checkpoint(path, step)))
            elif re.fullmatch(r"best_.*\d\.pth", name):
                best.append(((os.path.getmtime(path), 0), Checkpoint(path)))
        return [each for _, each in sorted(found or best, key=lambda pair: pair[0])]

    def _epoch_of(self, path: str, step: int) -> int:
        """The number of the last regular checkpoint that may be older, if those count epochs."""
        if not self._counts_epochs:
            return 0
        if (epoch := _epoch_of_extra(path)) is None:
            epoch = (step - 1) // self.epoch_length()
        return epoch + (not self.hook.by_epoch)  # mmcv then saves under the running epoch's number

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        named = self.runner.model.named_parameters()
        return {k: tuple(p.shape) for k, p in named if not torch.nn.parameter.is_lazy(p)}

    # Saving

    def after_iteration(self) -> None:
        """When all hooks have had it, and before the runner counts it."""
        step = self.runner.iter + 1
        if step != self.runner.max_iters and any(step % each for each in self.accumulation()):
            return
        if (due := self._loop.after_step()) is None:
            return
        name = self._extra_template.format(step)
        path = os.path.join(self.folder, name)
        if self._counts_epochs or self._saved_at != step:
            if self.runner.rank == 0:
                self.write(name, {MARK_KEY: _MARK.format(name=name, epoch=self.runner.epoch)})
            self.saved(path)
        if due == "stop":
            self._loop.stop(step, path)

    def saved(self, extra: str | None = None) -> None:
        """After a regular checkpoint, or after that `extra` one."""
        self._saved_at = self.runner.iter + 1
        if self.runner.rank == 0:
            older = self._extras_from_before() if self._extras is None else self._extras
            self._extras = [extra] if extra else []
            self._delete([each for each in older if each != extra])
        self._loop.saved()

    def _extras_from_before(self) -> list[str]:
        """Those that this run has got beyond. It has no say in them if it did not resume."""
        names = folders.names_in(self.folder) if self.is_local else []
        steps = {
            os.path.join(self.folder, name): _number_in(name, self._extra_template)
            for name in names
        }
        return [
            path
            for path, step in steps.items()
            if step is not None
            and step <= self.began_at
            and os.path.abspath(path) not in auto_resume.passed_over
            and os.path.abspath(path) != os.path.abspath(self.asked_for or "")
            and _epoch_of_extra(path) is not None
        ]

    def _delete(self, paths: list[str]) -> None:
        if not paths:
            return
        was_finite = self._was_finite
        self._was_finite = all(bool(p.isfinite().all()) for p in self.runner.model.parameters())
        if was_finite and not self._was_finite:  # these are the last good ones
            return
        for path in paths:
            with pending.own_calls(), suppress(OSError):
                nbytes = folders.tree_bytes(path)
                self.hook.file_client.remove(path)
                events.record("rotated", path=os.path.abspath(path), nbytes=nbytes)


def current(runner: Any) -> Training | None:
    return _current if _current is not None and _current.runner is runner else None


def saving_hook(runner: Any, kind: type) -> Any:
    """The first that saves regular checkpoints, or None."""
    hooks: Any = (each for each in runner.hooks if isinstance(each, kind))
    return next((each for each in hooks if each.interval > 0 or each.save_last), None)


def without_a_hook(run: Run, call: Call) -> Any:
    with stopping.training(run, can_save=False):
        return call.proceed()


def noting_the_save(save: Callable[[Run, Call], Any], run: Run, call: Call) -> Any:
    """Wraps the method with which a CheckpointHook saves."""
    result = save(run, call)
    if (training := current(call["runner"])) and call["self"] is training.hook:
        training.saved()
    return result


def _folder_of(hook: Any, runner: Any) -> str:
    """The hook works it out only as the training begins."""
    if hasattr(hook, "file_client") or not hook.out_dir or hook.out_dir == runner.work_dir:
        return str(hook.out_dir or runner.work_dir)
    return os.path.join(str(hook.out_dir), os.path.basename(str(runner.work_dir).rstrip(os.sep)))


def _number_in(name: str, template: str) -> int | None:
    for digits in re.findall(r"\d+", name):
        if template.format(int(digits)) == name:
            return int(digits)
    return None


def _epoch_of_extra(path: str) -> int | None:
    """None for any other file."""
    mark = _MARK.format(name=re.escape(os.path.basename(path)), epoch=r"(\d+)")
    with suppress(OSError), open(path, "rb") as file:
        if found := re.search(mark.encode(errors="replace"), file.read(_HEAD_BYTES)):
            return int(found[1])
    return None
