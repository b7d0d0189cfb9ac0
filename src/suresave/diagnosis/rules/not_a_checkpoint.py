"""Something else under a checkpoint's name: a web page, a pointer, another format."""

from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue

_BY_FIRST_BYTE = {
    "v": "a git-LFS pointer: a short text file that stands in for the real one",
    "<": "a web page, such as a download's error or sign-in page",
    "{": "JSON, such as a server's error message",
}
_FOREIGN_START = (
    "The file does not start as a checkpoint does. It may be text, an archive to unpack, a part "
    "of an unzipped checkpoint, or a file from a much newer torch."
)
_NO_OPCODES = "\n\r\x1f\xef"  # text, gzip, a byte-order mark
_GIBBERISH = ("UnpicklingError", "UnicodeDecodeError", "KeyError", "IndexError", "ValueError")


def detect(event: Event, log: Log) -> Clue | None:
    if event.activity == "data":
        return None
    if event.says(r"cloned a repository without having git-lfs"):
        return Clue("certain", f"The file is {_BY_FIRST_BYTE['v']}.")
    if event.says(r"deserializing.{0,20}header too large"):
        return Clue(
            "likely",
            "The file does not start as safetensors does. Most often it is a git-LFS pointer, a "
            "web page, or a torch file under the wrong name.",
        )
    if event.says(
        r"(?:failed locating file|file not found:) \S{0,80}constants\.pkl"
        r"|received a file from .torch\.save|Legacy model format is not supported"
    ):
        return Clue(
            "likely",
            "torch.jit.load needs a TorchScript archive, and this is a torch.save file.",
            advice="Read it with torch.load, or export the model with torch.jit.save.",
        )
    if event.says(r"Invalid magic number; corrupt file"):
        return Clue("likely", "The file is a pickle, but not one that torch.save wrote.")
    if event.says(r"file in archive is not in a subdirectory|archive does not contain any files"):
        return Clue("likely", "The file is a ZIP archive, but not one that torch wrote.")
    if event.says("A load persistent id instruction") and not _is_other_pickle(event):
        return Clue(
            "likely",
            "This is the pickle from inside a checkpoint, or plain pickle was given a checkpoint.",
            advice="Do not unzip a checkpoint: give the whole file to torch.load.",
        )
    if event.says(r"is not a (?:zero|model state) checkpoint"):
        return Clue("likely", "The file is not the part of a ZeRO checkpoint that its name says.")
    if event.says(r"Expected hasRecord\(.version"):
        return Clue("possible", "The file is a ZIP archive without the records that torch writes.")
    if not event.loading and event.activity != "unknown":
        return None
    first = _first_byte(event)
    if first in _BY_FIRST_BYTE:
        reason = f"The file starts with {first!r}, so it is probably {_BY_FIRST_BYTE[first]}."
        return Clue("likely", reason, overrides=("weights-only",), quote="Unsupported operand")
    if first and event.loading and (event.says("invalid load key") or first in _NO_OPCODES):
        return Clue("likely", _FOREIGN_START, overrides=("weights-only",))
    if first and event.says("invalid load key") and not event.frames and first != r"\x00":
        return Clue("possible", _FOREIGN_START)
    at_the_start = event.ends_in(r"magic_number = pickle_module\.load", depth=1)
    if at_the_start and event.kind in _GIBBERISH and not event.says("truncated|Weights only"):
        return Clue("likely", _FOREIGN_START)
    if (
        (event.loading or event.kind)
        and not event.frames
        and event.says(r"could not find MARK|stack underflow")
    ):
        return Clue("possible", _FOREIGN_START)
    return None


def _is_other_pickle(event: Event) -> bool:
    return event.ends_in(r"\bpickle\.load\(", 1) and not event.ends_in(
        r"\.pth?\b|ckpt|checkpoint", 1
    )


def _first_byte(event: Event) -> str:
    if key := event.says(r"invalid load key, '(.{1,4}?)'"):
        return key[1]
    operand = event.says(r"Unsupported operand (\d{1,3})\b")
    return chr(int(operand[1])) if operand else ""


def advise(log: Log) -> str:
    return (
        "`suresave verify FILE` says what the file really is. For a pointer, run `git lfs pull`; "
        "for a web page, download from the direct link; for another format, use its own loader."
    )
