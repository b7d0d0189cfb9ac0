"""Hugging Face's Trainer: `checkpoint-N` appears whole, and only then is an older one deleted."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from suresave import events
from suresave.distributed.team import ranks_named
from suresave.integrations.patches import hf_folders, hf_rehearsal
from suresave.protection import folder_saves, hooking
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.storage import folders

_after_commit: ContextVar[list[tuple[str, Callable[[], object]]] | None] = ContextVar(
    "after", default=None
)
_was_partial = False


def patch(module: ModuleType, run: Run) -> None:
    hf_folders.require_known_version(module)
    trainer = module.Trainer
    hooking.find(trainer, "_get_output_dir", "trial")
    hooking.find(trainer, "_push_from_checkpoint", "checkpoint_folder")
    hooks: list[tuple[hooking.Seam, Callable[[Call], Any]]] = [
        (hooking.find(trainer, "_save_checkpoint", "self", "trial"), partial(_save, run)),
        (hooking.find(trainer, "_save", "self", "output_dir"), partial(_save_model, run)),
        (hooking.find(module.TrainerState, "save_to_json", "json_path"), partial(_save_state, run)),
        (hooking.find(module.CallbackHandler, "call_event", "event"), partial(_on_event, run)),
    ]
    if hasattr(trainer, "_rotate_checkpoints"):  # 4.x
        hooks.append((hooking.find(trainer, "_sorted_checkpoints", "self"), _sort))
    else:
        rotation = hooking.find(module, "rotate_checkpoints", "output_dir", "best_model_checkpoint")
        hooks.append((rotation, partial(_rotate, run)))
    for seam, wrapper in hooks:
        seam.wrap(wrapper)


def _save(run: Run, call: Call) -> Any:
    trainer = call["self"]
    ranks, home = trainer.args.world_size, os.fspath(trainer._get_output_dir(trial=call["trial"]))
    target = os.path.join(home, f"checkpoint-{trainer.state.global_step}")
    why = folder_saves.why_not(ranks, trainer.args.device, [trainer.model_wrapped])
    _find_earlier_best(trainer.state, home)
    run.housekeeper.best_sources["hf"] = partial(_best, trainer.state, home)
    best, later = trainer.state.best_model_checkpoint, list[tuple[str, Callable[[], object]]]()
    options: dict[str, Any] = {"replaced": folders.names_in(target), "why_unstaged": why}
    token = _after_commit.set(later)
    try:
        with (
            folder_saves.staged(run, target, [home], ranks, all_write=True, **options) as folder,
            _replaced(trainer, "_get_output_dir", lambda trial=None: os.path.dirname(folder.path)),
            _put_off(run, trainer, "_push_from_checkpoint"),
            _put_off(run, trainer, "_rotate_checkpoints"),
        ):
            result = call.proceed()
            _name_the_best(run, trainer.state)
    except BaseException:
        trainer.state.best_model_checkpoint = best
        raise
    finally:
        _after_commit.reset(token)
    hf_folders.note_written(target)
    rotates = _may_rotate(run, target, folder.absent_ranks)
    for name, action in later:
        if rotates or "rotate" not in name:
            action()
    return result


def _may_rotate(run: Run, target: str, absent_ranks: list[int]) -> bool:
    """One save by rank 0 alone does not push out a whole one. If the script goes on so, it must."""
    global _was_partial
    was_partial, _was_partial = _was_partial, bool(absent_ranks)
    if absent_ranks and not was_partial:
        events.warning(
            "retention",
            f"{target} lacks the files of {ranks_named(absent_ranks)}, which took no part in that "
            "save. No older checkpoint is deleted for it.",
            once="partial",
        )
    return was_partial or not absent_ranks


def _best(state: Any, home: str) -> list[object]:
    step = getattr(state, "best_global_step", None)
    return [state.best_model_checkpoint, step and os.path.join(home, f"checkpoint-{step}")]


def _find_earlier_best(state: Any, home: str) -> None:
    """The Trainer will look for it in the hidden folder, where only the new checkpoint is."""
    if step := getattr(state, "best_global_step", None):
        best = os.path.join(home, f"checkpoint-{step}")
        if os.path.exists(best):
            state.best_model_checkpoint = best


def _name_the_best(run: Run, state: Any) -> None:
    state.best_model_checkpoint = _final(run, state.best_model_checkpoint)


def _final(run: Run, value: Any) -> Any:
    return run.staged.final_name(value) if run.staged and isinstance(value, str) else value


@contextmanager
def _replaced(trainer: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """On the instance, which also puts aside a subclass's own method."""
    own = vars(trainer)
    earlier = {name: own[name]} if name in own else {}
    own[name] = method
    try:
        yield
    finally:
        del own[name]
        own.update(earlier)


@contextmanager
def _put_off(run: Run, trainer: Any, name: str) -> Iterator[None]:
    if (method := getattr(trainer, name, None)) is None:
        yield
        return

    def remember(*args: Any, **kwargs: Any) -> None:
        named = {key: _final(run, value) for key, value in kwargs.items()}
        _when_committed(name, partial(method, *(_final(run, value) for value in args), **named))

    with _replaced(trainer, name, remember):
        yield


def _when_committed(name: str, action: Callable[[], object]) -> None:
    if (later := _after_commit.get()) is None:
        action()
    else:
        later.append((name, action))


def _rotate(run: Run, call: Call) -> None:
    paths = {name: _final(run, call[name]) for name in ("output_dir", "best_model_checkpoint")}
    _when_committed("rotate", partial(call.proceed, **paths))


def _sort(call: Call) -> list[str]:
    return hf_folders.in_order_of_deletion(call.proceed(), call["self"].state.best_model_checkpoint)


def _save_model(run: Run, call: Call) -> Any:
    trainer = call["self"]
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        return call.proceed()  # a collective, which one rank cannot repeat
    folder = os.fspath(call["output_dir"] or trainer.args.output_dir)
    return folder_saves.with_room(run, folder, call.proceed)


def _save_state(run: Run, call: Call) -> Any:
    _name_the_best(run, call["self"])
    return folder_saves.with_room(run, os.fspath(call["json_path"]), call.proceed)


def _on_event(run: Run, call: Call) -> Any:
    hf_rehearsal.on_event(run, call["event"], call["self"], call["args"], call["state"])
    return call.proceed()
