"""One call of Hugging Face's `Trainer.train`: it stops when told to, saves by the clock, and takes
up a checkpoint exactly where that was saved.

The Trainer logs, evaluates and saves in one method, after each step and after each epoch. All
that is decided here comes after that method, so no callback can undo it through the control flags.
"""

import logging
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from suresave import events
from suresave.formats.layouts import TRAINER
from suresave.frameworks.transformers import checkpoints
from suresave.frameworks.transformers.checkpoints import Note, Stored
from suresave.frameworks.transformers.data_order import DataOrder
from suresave.protection import stopping
from suresave.protection.hooking import Call
from suresave.protection.pretrained_saves import replaced
from suresave.protection.protected_run import Run
from suresave.tensors import random_state

# A stop waits this long for an evaluation. Providers give 5 to 120 s, and the save needs its share.
_EVALUATION_SECONDS = 2

_calls: Counter[str] = Counter()  # of train(), by output folder
_open: list["Training"] = []


class _EvaluationCut(BaseException):
    pass


def train(run: Run, call: Call, after_step_names: list[str]) -> Any:
    """`after_step_names` are the parameters of `_maybe_log_save_evaluate` in this release."""
    trainer, trial, asked = call["self"], call["trial"], call["resume_from_checkpoint"]
    earlier, start = _calls[key := os.path.realpath(trainer.args.output_dir)], asked
    if run.settings.resume and trial is None:
        start = checkpoints.choose(run, trainer, asked, earlier)
    managers = [getattr(each, "jit_manager", None) for each in trainer.callback_handler.callbacks]
    can_save = any(managers) or trainer.args.save_strategy != "no"
    known = {"trial": trial, "ignore_keys_for_eval": call["ignore_keys_for_eval"]}
    _calls[key] += trial is None  # a trial has a folder of its own
    try:
        with stopping.training(run, can_save=can_save) as loop:
            for manager in filter(None, managers):
                if loop.can_stop:
                    _take_over_jit(manager)
            training = Training(run, trainer, loop, dict.fromkeys(after_step_names) | known)
            with training.installed(earlier, start, can_save=can_save):
                return call.proceed(resume_from_checkpoint=start)
    except KeyboardInterrupt:  # a notebook's cell that is run again goes on
        _calls[key] -= trial is None
        raise


def on_event(run: Run, call: Call) -> Any:
    """In place of a callback handler's `call_event`."""
    training = next((each for each in _open if each.trainer.callback_handler is call["self"]), None)
    if call["event"] == "on_train_begin" and run.settings.resume and not call["state"].global_step:
        if training is None:
            folder = os.fspath(call["args"].output_dir)
            checkpoints.refuse_to_start_over(folder, "a Trainer with a training loop of its own")
        elif training.is_trial:
            folder = os.path.dirname(training.path)
            checkpoints.refuse_to_start_over(folder, "a hyperparameter search")
    return training.on_event(call) if training else call.proceed()


def spared() -> list[str]:
    """What the Trainer's rotation is not to see just now."""
    return [os.path.abspath(path) for each in _open for path in each.spared()]


def add_note(state: Any) -> None:
    """Just before trainer_state.json is written."""
    for each in _open:
        if each.trainer.state is state and each.is_noted:
            each.note.store_in(state)


class Training:
    def __init__(self, run: Run, trainer: Any, loop: stopping.Loop, arguments: dict[str, Any]):
        self.trainer, self.note = trainer, Note()
        self._keeps_the_last = False
        self._run, self._loop, self._arguments = run, loop, arguments
        self._order = DataOrder()
        self._start: Stored | None = None  # only if this resume is ours to mend
        self._saved_step: int | None = None
        self._whole_step: int | None = None  # the latest with the optimizer's state
        self._extra_steps: set[int] = set()
        self._is_finished = False
        self._can_save = self._may_cut = False
        self._stop_since: float | None = None

    @property
    def path(self) -> str:
        home = self.trainer._get_output_dir(trial=self._arguments["trial"])
        return os.path.join(home, f"checkpoint-{self.trainer.state.global_step}")

    @property
    def is_trial(self) -> bool:
        return self._arguments["trial"] is not None

    @property
    def is_noted(self) -> bool:
        """Other checkpoints stay as the Trainer writes them."""
        is_ours = self.note.is_extra or self.note.owes_evaluation or self._stop_since is not None
        return self._run.settings.resume or is_ours

    @contextmanager
    def installed(self, call: int, start: Any, *, can_save: bool) -> Iterator[None]:
        trainer, self.note.call = self.trainer, call
        settings = self._run.settings
        self._can_save = can_save and bool(self._loop.can_stop or settings.every or settings.resume)
        module = sys.modules["transformers.trainer"]
        if start is True and os.path.isdir(trainer.args.output_dir):
            start = module.get_last_checkpoint(trainer.args.output_dir)
        if start and start is not True:
            stored = Stored.read(os.fspath(start))
            self._start = stored if settings.resume or stored.note else None
        hooks: dict[str, Callable[..., Any]] = {}
        if self._can_save or self._start:
            hooks |= {
                "_maybe_log_save_evaluate": self._after_step,
                "_save_checkpoint": self._save,
                "_save_rng_state": self._save_random_state,
                "get_batch_samples": self._fetch,
            }
        self._load_random_state = trainer._load_rng_state
        with ExitStack() as stack:
            if self._start:
                hooks |= {"_load_rng_state": lambda *_: None, "_evaluate": _unless_on_start}
                hooks["_load_from_checkpoint"] = partial(checkpoints.load_weights, trainer)
                skip = partial(self._order.skip, module.skip_first_batches)
                stack.enter_context(replaced(module, "skip_first_batches", skip))
                module.logger.addFilter(self._is_true)
                stack.callback(module.logger.removeFilter, self._is_true)
            for name, hook in hooks.items():
                stack.enter_context(replaced(trainer, name, partial(hook, getattr(trainer, name))))
            _open.append(self)
            stack.callback(_open.remove, self)
            yield

    def spared(self) -> list[str]:
        args, state = self.trainer.args, self.trainer.state
        # At its end the Trainer deletes all but the best, if save_total_limit is 1. --resume would
        # then train the steps after that one again.
        if self._keeps_the_last:
            return [self.path]
        # Some releases do not know their best under this strategy, as it is always the newest.
        if self.note.is_extra and args.save_strategy == "best" and not state.best_model_checkpoint:
            found = map(Stored.read, TRAINER.steps_in(os.path.dirname(self.path)))
            return [each.path for each in found if not (each.note and each.note.is_extra)][-1:]
        return []

    def on_event(self, call: Call) -> Any:
        event = call["event"]
        if self._is_finished and event in ("on_epoch_begin", "on_epoch_end"):
            return call["control"]
        if event == "on_train_begin" and self._start:
            _restore_callbacks(self.trainer)
            self.trainer.control = call.proceed()
            self._take_up(self._start)
            return self.trainer.control
        if event in ("on_step_end", "on_epoch_end"):
            self.note.has_epoch_ended = event == "on_epoch_end"
        elif event == "on_evaluate":  # callbacks have seen a result, so it cannot be repeated
            self._may_cut, was_ending = False, call["control"].should_training_stop
            control = call.proceed()
            self.note.has_stopped_early |= control.should_training_stop and not was_ending
            return control
        elif event == "on_prediction_step" and self._may_cut and self._is_out_of_time():
            raise _EvaluationCut
        return call.proceed()

    def _after_step(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Also after each epoch."""
        trainer, note = self.trainer, self.note
        if self._is_finished:
            return
        if trainer.control.should_evaluate and self._can_save and _is_evaluation_plain(trainer):
            self._may_cut, before = True, random_state.peek()
        try:
            stock(*args, **kwargs)
        except _EvaluationCut:
            random_state.restore(before)
            note.owes_evaluation, note.owes_save = True, trainer.control.should_save
            self._whole_step = None
        finally:
            self._may_cut = False
        is_ending = trainer.control.should_training_stop
        is_at_boundary = is_ending or float(trainer.state.epoch or 0).is_integer()
        if not self._can_save or (
            is_at_boundary and not (note.has_epoch_ended or note.owes_evaluation)
        ):
            return  # the epoch's end follows at once, with its own evaluation and save
        due, step = self._ask(), trainer.state.global_step
        # Without its last step on the disk, a run would not be known as finished.
        is_last = is_ending and self._run.settings.resume and not self.is_trial
        if (due and self._whole_step != step) or (is_last and self._saved_step != step):
            self._save_extra()
        self._keeps_the_last = is_last  # only now, as that save's rotation has to count it
        if due == "stop":
            self._loop.stop(step, self.path)

    def _ask(self) -> str | None:
        if self._stop_since is not None:
            return "stop"
        if (due := self._loop.after_step()) == "stop":
            self._stop_since = time.monotonic()
        return due

    def _is_out_of_time(self) -> bool:
        """Between the batches of an evaluation, of which all ranks have as many."""
        if self._ask() != "stop":
            return False
        assert self._stop_since is not None
        is_late = time.monotonic() - self._stop_since > _EVALUATION_SECONDS
        votes = torch.tensor([int(is_late)], device=self.trainer.args.device)
        return bool(self.trainer.accelerator.gather(votes).any())

    def _save_extra(self) -> None:
        """It is for a resume, so it is whole whatever save_only_model says."""
        trainer, before = self.trainer, random_state.peek()
        step = trainer.state.global_step
        self.note.is_extra = self._saved_step != step or step in self._extra_steps

        def save_random_state(output_dir: str) -> None:
            random_state.restore(before)  # what a subclass draws in this save must not count
            stock(output_dir)

        stock = trainer._save_rng_state
        with (
            replaced(trainer.args, "save_only_model", False),
            replaced(trainer, "_save_rng_state", save_random_state),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, self._arguments["trial"])
        self.note.is_extra = False
        handler = trainer.callback_handler
        trainer.control = handler.on_save(trainer.args, trainer.state, trainer.control)
        random_state.restore(before)

    def _save(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = self.trainer.state
        step = state.global_step
        (self._extra_steps.add if self.note.is_extra else self._extra_steps.discard)(step)
        # The best is the best evaluation that has a checkpoint, and must not depend on ours.
        if getattr(state, "best_global_step", None) in self._extra_steps:
            number = (state.best_model_checkpoint or "").rpartition("-")[2]
            state.best_global_step = int(number) if number.isdecimal() else None
        result = stock(*args, **kwargs)
        self._saved_step = step
        if not self.trainer.args.save_only_model:
            self._whole_step = step
            self._loop.saved()
        return result

    def _save_random_state(self, stock: Callable[[str], None], output_dir: str) -> None:
        if self.is_noted:
            self._order.save(stock, output_dir)
        else:
            stock(output_dir)

    def _fetch(self, stock: Callable[..., Any], epoch_iterator: Any, *args: Any, **kw: Any) -> Any:
        if self._is_finished:
            return [], None
        return stock(self._order.follow(epoch_iterator), *args, **kw)

    def _take_up(self, start: Stored) -> None:
        """Does what the unbroken run did between that save and its next step."""
        trainer, args, state = self.trainer, self.trainer.args, self.trainer.state
        saves_by = args.eval_strategy if args.save_strategy == "best" else args.save_strategy
        note = start.note or Note(has_epoch_ended=saves_by == "epoch")
        is_over = start.has_stopped_early and self._run.settings.resume
        self.note = Note(
            self.note.call, has_epoch_ended=note.has_epoch_ended, has_stopped_early=is_over
        )
        step, is_at_boundary = state.global_step, float(state.epoch or 0).is_integer()
        if os.path.realpath(start.path) == os.path.realpath(self.path):
            self._saved_step = self._whole_step = step
            self._extra_steps = {step} if note.is_extra else set()
        _prepare_loaders(trainer)
        self._order.load(self._load_random_state, start.path)
        trainer.control.should_training_stop = is_over or step >= state.max_steps
        if note.owes_evaluation:
            trainer.control.should_evaluate, trainer.control.should_save = True, note.owes_save
            self._repeat_after_step()
        if not note.has_epoch_ended and (is_at_boundary or trainer.control.should_training_stop):
            self._end_epoch()
        self._is_finished = trainer.control.should_training_stop
        if self._is_finished:
            self._keeps_the_last = self._run.settings.resume
            words = f"Training had finished at step {step}, so no step is trained again."
            events.info("remark", words, once=f"finished {os.path.abspath(start.path)}")

    def _end_epoch(self) -> None:
        trainer, handler = self.trainer, self.trainer.callback_handler
        trainer.control.should_evaluate = trainer.control.should_save = False
        try:
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        except Exception as error:  # it may count on steps, and the Trainer would not call it
            events.warning(
                "remark",
                "The checkpoint was saved just before the end of an epoch, and a callback's "
                f"on_epoch_end fails without the steps before it ({error!r}). Training goes on "
                "without that call.",
                once="on_epoch_end",
            )
        self._repeat_after_step()

    def _repeat_after_step(self) -> None:
        """It logs no loss, as no step has been trained since the last log."""
        known = {"model": self.trainer.model_wrapped, "start_time": time.time()}
        known["epoch"] = int(self.trainer.state.epoch or 0)
        values = (known.get(name, value) for name, value in self._arguments.items())
        self.trainer._maybe_log_save_evaluate(*values)

    def _is_true(self, record: logging.LogRecord) -> bool:
        return not (self._is_finished and "not to be a single sample" in str(record.msg))


def _unless_on_start(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The unbroken run had eval_on_start at step 0 only, and early stopping would count it."""
    return None if kwargs.get("skip_scheduler") else stock(*args, **kwargs)


def _prepare_loaders(trainer: Any) -> None:
    """Persistent workers draw a seed only as they start, which the unbroken run has behind it."""
    loaders, data = [trainer.callback_handler.train_dataloader], trainer.eval_dataset
    if hasattr(loaders[0], "set_epoch"):  # the loader that skips may not reach the sampler
        loaders[0].set_epoch(int(trainer.state.epoch or 0))
    was_evaluated = any(key.startswith("eval_") for log in trainer.state.log_history for key in log)
    if trainer.args.dataloader_persistent_workers and was_evaluated and data is not None:
        loaders += map(trainer.get_eval_dataloader, data if isinstance(data, dict) else [None])
    for loader in loaders:
        if getattr(loader, "persistent_workers", False):
            iter(getattr(loader, "base_dataloader", loader))


def _restore_callbacks(trainer: Any) -> None:
    """Such as the count of early stopping, which the Trainer stores and by default ignores."""
    for callback in trainer.callback_handler.callbacks:
        stored = trainer.state.stateful_callbacks.get(type(callback).__name__)
        for name, value in stored.get("attributes", {}).items() if isinstance(stored, dict) else ():
            setattr(callback, name, value)


def _is_evaluation_plain(trainer: Any) -> bool:
    """Other code may swap weights for the time of it, such as their moving average."""

    def is_foreign(owner: Any, name: str) -> bool:
        module = getattr(getattr(owner, name, None), "__module__", "")
        return not str(module).startswith("transformers.")

    return not is_foreign(trainer, "evaluate") and not any(
        is_foreign(each, "on_evaluate")
        and (is_foreign(each, "on_step_end") or is_foreign(each, "on_epoch_end"))
        for each in trainer.callback_handler.callbacks
    )


def _take_over_jit(manager: Any) -> None:
    """enable_jit_checkpoint saves each rank by its own timer, and lets the script go on."""
    if signal.getsignal(signal.SIGTERM) == manager._sigterm_handler:
        signal.signal(signal.SIGTERM, manager._original_sigterm_handler or signal.SIG_DFL)
