"""A file of the right kind whose bytes are wrong."""

from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue

_ZEROS = r"invalid load key, '\\x00'|Unsupported operand 0\b|filename 'storages' not found"
_DAMAGE = (
    r"invalid header or archive is corrupted|PytorchStreamReader failed reading file"
    r"|reading zip archive: unsupported multidisk|storage has wrong (?:byte )?size"
    r"|record size \(\d+ bytes\) mismatch"
    r"|deserializing.{0,20}(?:InvalidHeader|invalid (?:JSON|UTF-8|start)|TensorInvalidInfo"
    r"|invalid offset|ValidationOverflow|JsonError|overflow computing)"
    r"|storage key .{1,100} not found in deserialized_objects|Unknown saved id type"
)
_AS_ANOTHER_FORMAT = (
    r"deserializing.{0,20}header too large|invalid load key, '\\x|Expected hasRecord\(.version"
    r"|saved in the legacy \.tar format"
)
_CALLED_CORRUPT = (
    r"(?:checkpoint|ckpt|\.pth?|\.safetensors).{0,200}\b(?:is|seems|appears to be) corrupt"
    r"|Model has been downloaded but the SHA256"
)
_UNREADABLE = (
    r"Unable to load weights from (?:pytorch )?checkpoint file|PytorchStreamReader failed"
    r"|Error while deserializing"
)


def detect(event: Event, log: Log) -> Clue | None:
    if event.activity == "data":
        return None
    if event.says(_DAMAGE):
        return Clue("likely", "The file's structure contradicts itself.")
    if event.kind and not event.previous and event.says(_CALLED_CORRUPT):
        return Clue("possible", "The loader calls the file corrupt.", role="fallback")
    if not event.loading and not event.says("filename 'storages'"):
        return None
    if event.says(_ZEROS):
        return Clue(
            "likely",
            "The file is taken for a tar archive or has zeros for data, as after a power cut or a "
            "broken copy. A real tar archive has to be unpacked first.",
            overrides=("weights-only", "not-a-checkpoint"),
            quote=_ZEROS,
        )
    if event.says(
        r"Bad CRC-32|invalid hash value|checksum (?:does not|mismatch)|Bad magic number for"
        r"|Error -3 while decompressing"
    ):
        return Clue("likely", "The file does not match its checksum or its own directory.")
    if event.kind == "AssertionError" and event.ends_in("assert key in deserialized_objects", 1):
        return Clue("likely", "The file lists a tensor that its pickle does not have.")
    if event.says(_AS_ANOTHER_FORMAT):
        return Clue(
            "possible", "Damage to the file's first bytes gives the same error.", "consequence"
        )
    in_the_pickle = event.kind == "UnpicklingError" and event.ends_in(
        r"serialization\.py::_\w*load"
    )
    if in_the_pickle or event.says(_UNREADABLE):
        return Clue("possible", "The reader could not make sense of the file.", role="fallback")
    return None


def advise(log: Log) -> str:
    return (
        "`suresave verify FILE` names the damaged tensors, and `suresave salvage FILE -o OUT "
        "--fill-from OLDER` keeps the rest. If it was downloaded or copied, fetch it again. If "
        "several processes save to this path, let only one."
    )
