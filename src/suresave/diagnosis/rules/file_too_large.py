"""A limit on the size of one file, or of one pickled value."""

from suresave.diagnosis.failed_operation import touches_a_checkpoint
from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue, for_frameworks, sentences

_FAT32_LIMIT = 2**32
_LARGE_TENSOR = 2**27  # the position is where the failed tensor starts, short of the limit


def detect(event: Event, log: Log) -> Clue | None:
    if event.os_error == "EFBIG":
        if event.saving or touches_a_checkpoint(event):
            return Clue("certain", "The system refused to let the file grow any larger.")
        if event.activity == "unknown" and not event.says(r"HTTP|\b413\b"):
            return Clue("likely", "A file reached the limit on its size.")
    if event.activity in ("saving", "unknown") and event.says(
        r"serializ\w+ a (?:bytes object|string) larger than 4 GiB"
    ):
        return Clue(
            "certain" if event.saving else "possible",
            "One value that is not a tensor exceeds the 4 GiB that torch's pickle protocol allows.",
            advice="Store it as a tensor, or pass `pickle_protocol=4` to torch.save; such a file "
            "does not load with weights_only=True.",
        )
    if event.saving and event.says(r"LargeZipFile|force_zip64|'i' format requires -2147483648"):
        return Clue("likely", "The container that the trainer writes cannot hold this much.")
    if event.saving and event.says(r"EntityTooLarge"):
        return Clue("certain", "The object store refused an upload of this size.")
    if event.says(r"write_record\(\): incompatible function arguments.{0,600}, -\d"):
        return Clue(
            "likely",
            "A tensor's size overflowed a 32-bit number, as in old versions of torch on Windows.",
            advice="Upgrade torch, or split the tensor into parts of less than 2 GiB.",
        )
    in_the_old_format = event.ends_in(r"\._(?:set_from|write)_file\(", depth=1)
    if in_the_old_format and (event.os_error == "EINVAL" or event.says("Unknown error: -1")):
        return Clue(
            "possible",
            "Old versions of torch fail in this way past 2 GiB, on Windows and macOS.",
            advice="Upgrade torch.",
        )
    position = event.says(r"unexpected pos (\d{1,20}) vs")
    if position and 0 <= _FAT32_LIMIT - int(position[1]) < _LARGE_TENSOR:
        return Clue("possible", "The write stopped just short of 4 GiB, FAT32's limit.", "fallback")
    return None


def advise(log: Log) -> str:
    return sentences(
        "FAT32 holds at most 4 GiB a file: save to a disk with another file system.",
        not log.windows and "Check `ulimit -f` as well.",
        for_frameworks(log, transformers="A smaller `max_shard_size` splits the weights."),
    )
