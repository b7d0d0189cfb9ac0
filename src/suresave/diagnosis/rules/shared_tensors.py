"""Tied weights or views, in a format that stores each tensor by itself."""

from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue, for_frameworks, sentences


def detect(event: Event, log: Log) -> Clue | None:
    if event.says(
        r"Some tensors share memory|contain(?:ed|s) shared tensors"
        r"|shared tensors .{0,300}mismatching"
        r"|trying to find names to remove to save state dict|no suitable name to keep for saving"
    ):
        return Clue("certain", "safetensors cannot store tensors that share memory.")
    if event.says(r"view the same data as different types"):
        return Clue(
            "certain",
            "torch.save refuses two tensors of different dtypes over the same memory.",
            advice="Clone one of the two before saving.",
        )
    if event.says(r"trying to save a non contiguous tensor"):
        return Clue(
            "likely",
            "safetensors cannot store a strided view of another tensor's memory.",
            advice="Call `.contiguous()` on the tensors before saving, or use torch.save.",
        )
    if event.says(r"Removed shared tensors? .{0,600}while saving"):
        return Clue(
            "possible",
            "Tensors that seemed to share memory were left out of the file. That is harmless for "
            "tied weights, and loses weights when they are shards of one flat buffer.",
            role="background",
        )
    return None


def advise(log: Log) -> str:
    return sentences(
        "Use `safetensors.torch.save_model`, which handles tied weights, or clone the tensors, or "
        "use torch.save.",
        for_frameworks(
            log,
            transformers="With the Trainer, list the tied names in `_tied_weights_keys`, or set "
            "`save_safetensors=False` where your version has it.",
            accelerate="With Accelerate, pass `safe_serialization=False`.",
        ),
    )
