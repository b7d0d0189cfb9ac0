"""Which files a checkpoint that is a folder must have: one `Layout` for each way of writing one.

`verify`, a resume and a trainer's rotation all go by these.
"""

import fnmatch
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from suresave import phrasing
from suresave.errors import BadFileError
from suresave.formats import limits
from suresave.formats.checkpoint import Checkpoint
from suresave.storage import browsing, folders

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.\w+)")
_TRAINER_FOLDER = re.compile(r"(tmp-)?checkpoint-\d+")
TRAINER_MARK = "checkpoint-is-incomplete.txt"  # during its save at SIGTERM
_TRAINER_STATE = "trainer_state.json"
_WEIGHTS = (
    "*.safetensors", "*model*.bin", "*model*.pt", "*model*.pth", "*.h5", "*.msgpack", "*.gguf",
    "*.onnx", "*.ckpt*", "*.index.json", "pytorch_model_fsdp*", "global_step*",
)  # fmt: skip
# DeepSpeed keeps the first two in global_stepN, and FSDP the first in optimizer_0.
_TRAINER_RESUME_FILES = {
    "optimizer.pt": ("*optimizer*", "global_step*"),
    "scheduler.pt": ("scheduler*", "global_step*"),
    "rng_state.pth": ("rng_state*.pth",),
}
_MOST_NAMES = 20


@dataclass(frozen=True)
class Folder:
    path: str
    names: frozenset[str]  # of its files and its folders
    custom_count: int = 0  # the objects that a script has registered with Accelerate, if known

    def has(self, *patterns: str) -> bool:
        return any(
            fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in self.names
        )

    def is_huge(self, name: str) -> bool:
        path = os.path.join(self.path, name)
        return browsing.isfile(path) and browsing.size_of(path) > limits.JSON_BYTES

    def read(self, name: str) -> bytes | None:
        """A small file's bytes. None where it cannot be read."""
        path = os.path.join(self.path, name)
        try:
            return None if self.is_huge(name) else browsing.read(path, limits.JSON_BYTES)
        except (OSError, BadFileError):  # the second if it shrinks
            return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            fields = json.loads(self.read(name) or b"")
        except (ValueError, RecursionError):
            return None
        return fields if isinstance(fields, dict) else None


Rule = Callable[[Folder], Iterable[str]]


@dataclass(frozen=True)
class Layout:
    # What shows that its save did not come to the end. A resume passes over such a folder.
    unfinished: Rule = lambda folder: ()
    # What else is missing. A user may have deleted that, and the trainer may do without.
    lacking: Rule = lambda folder: ()
    recognises: Callable[[Folder], bool] = lambda folder: True
    numbered: re.Pattern[str] | None = None  # the names that the trainer gives, with their step
    last_archives: tuple[str, ...] = ()  # the files that it writes last, if torch.save does

    def __call__(self, folder: Folder) -> list[str]:
        """All that is wrong with a folder, and nothing for one of another kind."""
        return [*self.lacking(folder), *self.unfinished(folder)] if self.recognises(folder) else []

    def is_whole(self, path: str, custom_count: int = 0) -> bool:
        folder = Folder(path, frozenset(folders.names_in(path)), custom_count)
        last = (name for glob in self.last_archives for name in fnmatch.filter(folder.names, glob))
        return not any(self.unfinished(folder)) and all(
            zipfile.is_zipfile(os.path.join(path, name)) for name in last
        )

    def steps_in(self, parent: str) -> dict[str, int]:
        """By path, the lowest first."""
        assert self.numbered is not None
        matches = filter(None, map(self.numbered.fullmatch, folders.names_in(parent)))
        found = ((os.path.join(parent, match[0]), int(match[1])) for match in matches)
        return {
            path: step
            for path, step in sorted(found, key=lambda pair: pair[1])
            if os.path.isdir(path)
        }

    def checkpoints_in(self, parent: str, custom_count: int = 0) -> list[Checkpoint]:
        return [
            Checkpoint(path, step, step, is_whole=self.is_whole(path, custom_count))
            for path, step in self.steps_in(parent).items()
        ]


def _lacks(names: list[str], which: str) -> str:
    shown = [phrasing.printable(name[:200]) for name in names]
    return f"It lacks {phrasing.listing(shown, _MOST_NAMES)}, {which}."


def _shards(folder: Folder) -> Iterator[str]:
    """Hugging Face splits large weights into numbered files, and writes their index last."""
    indexed: set[str] = set()
    for name in sorted(folder.names):
        if not re.search(r"\.(safetensors|bin)\.index(\.\w+)?\.json$", name):
            continue
        shown = phrasing.printable(name)
        weight_map = (folder.read_json(name) or {}).get("weight_map")
        if not isinstance(weight_map, dict):
            yield f"Its index {shown} is cut short or damaged."
            indexed |= folder.names
            continue
        shards = {str(shard) for shard in weight_map.values() if isinstance(shard, str)}
        indexed |= shards
        lacking = [
            shard for shard in shards if not browsing.exists(os.path.join(folder.path, shard))
        ]
        if lacking:
            yield _lacks(sorted(lacking), f"which {shown} lists")
    matches = filter(None, map(_SHARD.fullmatch, sorted(folder.names - indexed)))
    for stem, total, suffix in dict.fromkeys(match.group(1, 3, 4) for match in matches):
        if suffix in (".safetensors", ".bin"):
            numbered = (f"{stem}-{n:05}-of-{total}{suffix}" for n in range(1, int(total) + 1))
            if lacking := [name for name in numbered if name not in folder.names]:
                yield _lacks(lacking, "by the numbers of its other shards")
            elif folder.has("config.json") and not folder.has("*.index*.json"):
                yield _lacks([f"{stem}{suffix}.index.json"], "the index of its shards")


def _is_trainers(folder: Folder) -> bool:
    if folder.has("random_states_*.pkl"):  # Accelerate's, in a folder that is named alike
        return False
    if folder.has(_TRAINER_STATE) and folder.has("training_args.bin"):
        return True
    parent, name = browsing.split(folder.path)
    if not _TRAINER_FOLDER.fullmatch(name):
        return False
    if folder.has(_TRAINER_STATE, "training_args.bin", "rng_state*.pth"):
        return True
    # One that died early has nothing that only Trainer writes, but the ones before it do.
    try:
        siblings = filter(_TRAINER_FOLDER.fullmatch, browsing.listdir(parent))
    except OSError:
        return False
    return any(browsing.exists(os.path.join(parent, other, _TRAINER_STATE)) for other in siblings)


def _trainer_lacks(folder: Folder) -> Iterator[str]:
    """Hugging Face's Trainer writes the weights, then the state to resume from, then its own."""
    if not folder.has(*_WEIGHTS) and not folder.has("config.json", "adapter_config.json"):
        yield "It lacks the model's weights."
    # With save_only_model it writes none of them.
    if folder.has("optimizer.pt", "scheduler.pt", "rng_state*.pth"):
        lacking = [name for name, forms in _TRAINER_RESUME_FILES.items() if not folder.has(*forms)]
        if lacking:
            yield _lacks(lacking, "which Trainer needs to resume")


def _trainer_unfinished(folder: Folder) -> Iterator[str]:
    if not folder.has(_TRAINER_STATE):
        yield _lacks([_TRAINER_STATE], "which Trainer writes last")
    elif folder.read_json(_TRAINER_STATE) is None and not folder.is_huge(_TRAINER_STATE):
        yield f"Its {_TRAINER_STATE} is cut short or damaged."
    if folder.has(TRAINER_MARK):
        yield f"It holds {TRAINER_MARK}, which Trainer removes at the end of its save."


def _pretrained(folder: Folder) -> Iterator[str]:
    """save_pretrained writes the configuration before the weights."""
    for name, marker in (("config.json", "architectures"), ("adapter_config.json", "peft_type")):
        if name not in folder.names:
            continue
        config = folder.read_json(name)
        if config is None and folder.has("*model*.safetensors", "*model*.bin"):
            yield f"Its {name} is cut short or damaged."
        elif not folder.has(*_WEIGHTS, "*.pt", "*.pth") and (
            marker in (config or {}) or _is_trainers(folder)
        ):
            yield f"It lacks the weights of the model that its {name} describes."


def _is_accelerates(folder: Folder) -> bool:
    return folder.has("optimizer.bin") and not _is_trainers(folder)


def _accelerate_unfinished(folder: Folder) -> Iterator[str]:
    """Each rank writes its random state after the large files, and then rank 0 the custom ones."""
    custom = (f"custom_checkpoint_{number}.pkl" for number in range(folder.custom_count))
    if not folder.has("random_states_*.pkl"):
        yield _lacks(["random_states_0.pkl"], "which Accelerate writes after the optimizer")
    elif folder.has("random_states_0.pkl") and (lacking := sorted({*custom} - folder.names)):
        yield _lacks(lacking, "which Accelerate writes last")


def _deepspeed(folder: Folder) -> Iterator[str]:
    tag = (folder.read("latest") or b"").decode(errors="replace").strip()
    if re.fullmatch(r"global_step\d{1,20}", tag) and tag not in folder.names:
        yield _lacks([tag], "to which its file latest points")


TRAINER = Layout(_trainer_unfinished, _trainer_lacks, _is_trainers, re.compile(r"checkpoint-(\d+)"))
ACCELERATE = Layout(
    _accelerate_unfinished,
    recognises=_is_accelerates,
    numbered=re.compile(r"checkpoint_(\d+)"),
    last_archives=("random_states_*.pkl", "custom_checkpoint_*.pkl"),
)
RULES = (Layout(_shards), Layout(_pretrained), TRAINER, ACCELERATE, Layout(_deepspeed))
