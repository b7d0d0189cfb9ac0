"""Makes a loadable file from what is left of a broken one."""

import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from suresave import phrasing
from suresave.errors import BadFileError, CheckpointError
from suresave.formats import safetensors_header
from suresave.formats.pickled_tensors import Entry
from suresave.repair import rebuilding
from suresave.repair.archives import look_again
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.copying import Inflater, WrongRequest, is_same_file
from suresave.repair.inspection import refusal
from suresave.repair.rebuilding import Choices
from suresave.repair.survey import Problem, Survey
from suresave.repair.surveying import check_survey, open_survey, problem_of
from suresave.storage import targets, writer
from suresave.storage.reading import require_unchanged


@dataclass(frozen=True)
class Salvage:
    """Each tensor of the original is in one of the three lists."""

    recovered: list[Entry]
    lost: list[Entry]
    filled: list[Entry]
    unchecked: list[Entry]  # those of `recovered` that have all their bytes but no checksum
    nbytes: int
    lost_are_left_out: bool  # else None stands in their place
    warnings: list[str]
    trailing_bytes: int  # of the original, which are no part of its archive


def salvage(
    path: str,
    output: str,
    older_path: str | None = None,
    stages: Stages = no_progress,
) -> Salvage:
    """Raises a CheckpointError, and writes nothing, if the file does not tell what it held."""
    target = targets.resolve_path(output)
    for source in filter(None, (path, older_path)):
        if is_same_file(source, output):
            shown = phrasing.printable(source)
            raise WrongRequest(f"The output would replace the input {shown}. Give it another name.")
    # torch.load hands a path with this suffix to safetensors, whatever the file holds.
    to_safetensors = output.endswith(".safetensors")
    with ExitStack() as stack:
        survey = _examine(stack, path, "salvage", stages)
        _check_formats(survey, to_safetensors)
        older = _examine(stack, older_path, "fill from", stages) if older_path else None
        choices, warnings = _choose(survey, older, plain_only=to_safetensors)
        folder = target.folder if isinstance(target, targets.PathTarget) else None
        rebuild = rebuilding.as_safetensors if to_safetensors else rebuilding.as_archive
        try:
            payload, kept = rebuild(choices, Inflater(folder, stack))
        except BadFileError as error:
            raise refusal("salvage", path, [Problem(error.cause, str(error))]) from error
        except OSError as error:
            raise refusal("save", output, [problem_of(error)]) from error
        progress = stages("Writing", payload.nbytes)

        def after_chunk(nbytes: int) -> None:
            for source in filter(None, (survey, older)):
                require_unchanged(source.reader, source.reader.nbytes, source.modified_ns)
            progress(nbytes)

        payload.after_chunk = after_chunk
        warnings += writer.write_file(payload, target, writer.Policy()).warnings
    recovered = [entry for entry in survey.entries if id(entry.node) in kept]
    others = [entry for entry in survey.entries if id(entry.node) not in kept]
    return Salvage(
        recovered=recovered,
        lost=[entry for entry in others if id(entry.node) not in choices.filled],
        filled=[entry for entry in others if id(entry.node) in choices.filled],
        unchecked=[entry for entry in recovered if not survey.is_checked(entry.tensor)],
        nbytes=payload.nbytes,
        lost_are_left_out=to_safetensors,
        warnings=warnings,
        trailing_bytes=survey.trailing_bytes,
    )


def _examine(stack: ExitStack, path: str, verb: str, stages: Stages) -> Survey:
    try:
        survey = stack.enter_context(open_survey(path, direct=False))
        if survey.format in ("torchscript", "tar"):
            raise _unsupported(verb, path, survey)
        if past_limits := [found for found in survey.problems if found.cause == "file-too-large"]:
            raise refusal(verb, path, past_limits)
        if survey.pickle is None:
            advice = Problem("corrupt-file", "Nothing can be recovered. Use an earlier checkpoint.")
            is_ours = survey.format and survey.problems[0].cause in (
                "truncated-file",
                "corrupt-file",
            )
            raise refusal(verb, path, [*survey.problems, advice] if is_ours else survey.problems)
        try:
            check_survey(survey, stages(f"Checking {os.path.basename(path)}", survey.reader.nbytes))
            look_again(survey)
        except BadFileError as error:
            raise refusal(verb, path, [Problem(error.cause, str(error))]) from error
    except OSError as error:
        raise refusal(verb, path, [problem_of(error)]) from error
    return survey


def _unsupported(verb: str, path: str, survey: Survey) -> CheckpointError:
    kind = "a TorchScript program" if survey.format == "torchscript" else "a tar file"
    return BadFileError(
        "not-a-checkpoint",
        f"Cannot {verb} {phrasing.printable(path)}: it is {kind}.\n"
        "salvage takes the files of torch.save and of safetensors.",
    )


def _check_formats(survey: Survey, to_safetensors: bool) -> None:
    if to_safetensors and survey.format != "safetensors":
        raise WrongRequest("The result is a torch file, so its name cannot end in .safetensors.")
    if survey.format == "safetensors" and not to_safetensors:
        for entry in survey.entries:
            if not safetensors_header.is_torch_dtype(entry.tensor.dtype):
                raise WrongRequest(
                    f"torch has no dtype {entry.tensor.dtype}. Give the output a name that ends in "
                    ".safetensors."
                )


def _choose(survey: Survey, older: Survey | None, *, plain_only: bool) -> tuple[Choices, list[str]]:
    damaged = [entry for entry in survey.entries if survey.damage_of(entry.tensor)]
    filled: dict[int, Entry] = {}
    warnings = []
    if older is not None:
        filled, reasons = _stand_ins(survey, damaged, older, plain_only)
        warnings = [
            f"Not filled, as {reason}: {phrasing.listing(keys)}."
            for reason, keys in reasons.items()
        ]
    lost = [entry for entry in damaged if id(entry.node) not in filled]
    if risky := [entry.key for entry in lost if entry.is_argument]:
        warnings.append(
            f"The class that holds {phrasing.listing(risky)} may refuse None in its place, and "
            "the load would then fail."
        )
    return Choices(survey, older, filled, {id(entry.node) for entry in lost}), warnings


def _stand_ins(
    survey: Survey, damaged: list[Entry], older: Survey, plain_only: bool
) -> tuple[dict[int, Entry], dict[str, list[str]]]:
    """The older tensors that fit, and for each reason why one does not, the keys."""
    by_place = {entry.steps: entry for entry in older.entries}
    crowded = Counter(entry.steps for entry in older.entries) | Counter(e.steps for e in damaged)
    filled = {}
    unfilled = []
    for entry in damaged:
        other = by_place.get(entry.steps)
        if other is None or crowded[entry.steps] > 1:
            reason = "the older file has no tensor at that key"
        elif (other.tensor.dtype, other.tensor.shape) != (entry.tensor.dtype, entry.tensor.shape):
            reason = "the older tensor has another shape or dtype"
        elif older.damage_of(other.tensor) or not other.tensor.views:
            reason = "the older tensor is not whole either"
        elif older.byteorder != survey.byteorder:
            reason = "the older file has another byte order"
        elif plain_only and not other.tensor.views[0].is_plain:
            reason = "the older tensor is not laid out as safetensors needs"
        else:
            filled[id(entry.node)] = other
            continue
        unfilled.append((reason, entry))
    reasons: dict[str, list[str]] = {}
    for reason, entry in unfilled:
        if id(entry.node) not in filled:  # a tied weight may have been found under its other key
            reasons.setdefault(reason, []).append(entry.key)
    return filled, reasons
