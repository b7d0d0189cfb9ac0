"""Which checkpoint a call of `Trainer.train` goes on from, and what is noted in it for that."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any

from suresave import events
from suresave.errors import CheckpointError
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.layouts import TRAINER, Folder
from suresave.protection import auto_resume
from suresave.protection.pretrained_saves import replaced
from suresave.protection.protected_run import Run
from suresave.repair import resume_choice
from suresave.storage import folders
from suresave.tensors import private

NOTE = "suresave"  # the key of what is added to the Trainer's own files

_begun: set[str] = set()  # the folders in which this process has begun without a resume


@dataclass
class Note:
    """What trainer_state.json does not say. It lies among the attributes of the stored
    TrainerControl, which is the one place where the Trainer accepts a key that it does not know.
    """

    call: int = 0  # how many calls of train() for this folder the script had made before
    is_extra: bool = False  # the Trainer would not have saved this step
    has_epoch_ended: bool = False  # its on_epoch_end came before the save
    has_stopped_early: bool = False  # by an evaluation. A run that a time limit has ended goes on
    owes_evaluation: bool = False  # a stop cut it short
    owes_save: bool = False  # which was to follow that evaluation

    def store_in(self, state: Any) -> None:
        control = state.stateful_callbacks.setdefault("TrainerControl", {})
        control.setdefault("attributes", {})[NOTE] = asdict(self)


@dataclass(frozen=True)
class Stored:
    """A checkpoint's trainer_state.json."""

    path: str
    state: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> "Stored":
        return cls(path, _folder(path).read_json("trainer_state.json") or {})

    @property
    def note(self) -> Note | None:
        if not isinstance(found := self._of("TrainerControl", "attributes").get(NOTE), dict):
            return None
        return Note(**{each.name: found[each.name] for each in fields(Note) if each.name in found})

    @property
    def call(self) -> int:
        return (self.note or Note()).call

    def is_final(self, args: Any) -> bool:
        """Its run ended with it, and has not been given more steps or epochs since."""
        if args.max_steps > 0:
            is_extended = args.max_steps > self.state.get("max_steps", 0)
        else:
            is_extended = args.num_train_epochs > self.state.get("num_train_epochs", 0)
        is_last = self.state.get("global_step", 0) >= self.state.get("max_steps", 1)
        return self.has_stopped_early or (is_last and not is_extended)

    @property
    def has_stopped_early(self) -> bool:
        """Without a note, only the Trainer's own early stopping shows."""
        if self.note:
            return self.note.has_stopped_early
        count = self._of("EarlyStoppingCallback", "attributes").get(
            "early_stopping_patience_counter"
        )
        patience = self._of("EarlyStoppingCallback", "args").get("early_stopping_patience")
        return bool(count and patience and count >= patience)

    def _of(self, callback: str, part: str) -> dict[str, Any]:
        found: Any = self.state
        for key in ("stateful_callbacks", callback, part):
            found = found.get(key) if isinstance(found, dict) else None
        return found if isinstance(found, dict) else {}


def choose(run: Run, trainer: Any, asked: Any, call: int) -> Any:
    """The `resume_from_checkpoint` under --resume. False is what a flag that is not given makes
    of it, and no request. True asks for the newest, which an empty folder is forgiven to lack.
    """
    if asked and asked is not True:
        return asked
    folder = os.fspath(trainer.args.output_dir)
    if asked:
        return auto_resume.choose(run, folder, candidates=partial(_numbered, folder))
    if trainer.args.save_only_model and not run.settings.every:
        events.warning(
            "remark",
            "With save_only_model, --resume can go on only from a checkpoint that suresave has "
            "asked for. --every makes such checkpoints; else a crash leaves none.",
            once="only the model",
        )
    return auto_resume.choose(
        run,
        folder,
        candidates=partial(_of_this_call, trainer.args, call),
        shapes=partial(_shapes, trainer),
        lacks=partial(_lacks, trainer.args),
    )


def refuse_to_start_over(folder: str, who: str) -> None:
    """Under --resume, for training that is at step 0 and cannot be given a checkpoint."""
    words = f"--resume cannot resume {who}"
    if (real := os.path.realpath(folder)) not in _begun and TRAINER.steps_in(folder):
        raise CheckpointError(
            "bad-path",
            f"{words}, and starting from step 0 would overwrite the checkpoints in {folder}.\n"
            "Give it another output_dir, or run it without --resume and --restarts.",
        )
    _begun.add(real)
    events.warning("remark", f"{words}.", once=words)


def load_weights(
    trainer: Any, stock: Callable[..., None], path: str, *args: Any, **kw: Any
) -> None:
    """transformers 5 saves some weights under their names on the Hub, such as a mixture's experts.
    The Trainer does not translate them back, and would go on with those untrained.
    """
    warn = trainer._issue_warnings_after_load

    def load_the_rest(result: Any) -> None:
        model: Any = private.unwrapped(trainer.model)
        is_pretrained = isinstance(model, sys.modules["transformers"].PreTrainedModel)
        if is_pretrained and result.missing_keys and result.unexpected_keys:
            copy, found = type(model).from_pretrained(path, dtype="auto", output_loading_info=True)
            names = set(result.missing_keys).difference(found["missing_keys"])
            weights = {name: each for name, each in copy.state_dict().items() if name in names}
            model.load_state_dict(weights, strict=False)
            missing = [name for name in result.missing_keys if name not in weights]
            result = type(result)(missing, list(found["unexpected_keys"]))
        warn(result)

    if not hasattr(sys.modules["transformers.modeling_utils"], "revert_weight_conversion"):
        return stock(path, *args, **kw)
    with replaced(trainer, "_issue_warnings_after_load", load_the_rest):
        return stock(path, *args, **kw)


def _numbered(folder: str) -> list[Checkpoint]:
    """Not the model that a finished script has saved beside them."""
    names = {os.path.basename(path) for path in TRAINER.steps_in(folder)}
    return [c for c in resume_choice.candidates_in(folder) if os.path.basename(c.path) in names]


def _of_this_call(args: Any, call: int) -> list[Checkpoint]:
    """A script may train into one folder several times, as for folds or stages."""
    folder = os.fspath(args.output_dir)
    found = [(each, Stored.read(each.path)) for each in _numbered(folder)]
    own = [(each, stored) for each, stored in found if stored.call == call]
    latest = max((stored.call for _, stored in found), default=0)
    has_ended = any(stored.is_final(args) for _, stored in own)
    if latest > call and args.save_strategy != "no" and not has_ended:
        raise CheckpointError(
            "bad-path",
            f"Cannot resume from {folder}: the script trains into it more than once, and the "
            f"checkpoints of call {latest + 1} of train() have replaced the last one of call "
            f"{call + 1}.\nGive each call an output_dir of its own, or pass "
            "resume_from_checkpoint to the one that is to go on and leave out those before it.",
        )
    return [each for each, _ in own]


def _lacks(args: Any, path: str) -> str | None:
    if _folder(path).has("*optimizer*", "global_step*") or Stored.read(path).is_final(args):
        return None
    return "It holds the weights without the optimizer's state, as with save_only_model."


def _shapes(trainer: Any) -> dict[str, tuple[int, ...]]:
    named = trainer.model.named_parameters()
    return {name: tuple(getattr(each, "ds_shape", each.shape)) for name, each in named}


def _folder(path: str) -> Folder:
    return Folder(path, frozenset(folders.names_in(path)))
