"""Optimizer state that does not fit the layout that it is saved in or loaded into."""

from suresave.diagnosis.failed_operation import READS_A_CONFIG
from suresave.diagnosis.parsed_log import Event, Log, search
from suresave.diagnosis.rules import Clue, for_frameworks, sentences

_ELASTIC = r"_get_state_without_padding|_get_base_optimizer_state|::_restore_\w*elastic"
_LACKING = (
    r"Missing key in checkpoint state_dict: \S{0,40}optim|'initial_lr' is not spec"
    r"|Missing optimizer state for|Unable to load optimizer from checkpoint"
    r"|source state dict is empty, possibly because it was saved from a disabled instance"
    r"|is not in the optimizer state\. The FSDPParamInfo|to be a valid optimizer state dict"
    r"|but optim state_dict is empty"
)
_UNEVEN = (
    r"Differing optimizer state (?:types|names)|optimizer state does not have same shape"
    r"|comprising a single flat parameter must have|should have the same saved param_group value"
    r"|Optimizer does not match|OptimizerParamScheduler: .{0,200}do not match"
)
_STATE_KEYS = r"^(?:param_groups|(?:max_)?exp_avg(?:_sq)?|momentum_buffer|square_avg|capturable)$"
_STATE_FRAMES = (
    r"optim\w*(?:/\w+)?\.py::(?:load_)?state_dict|optim\w*(?:'\])?\.load_state_dict\("
    r"|::_?(?:load|save|restore)_(?:zero_checkpoint|optimizer)|optim_state_dict|_optim_utils\.py"
    r"|(?:zero/\w+|_optimizer)\.py::(?:_rigid_)?(?:load_)?state_dict"
)


def detect(event: Event, log: Log) -> Clue | None:
    if event.kind in ("IndexError", "AssertionError", "TypeError") and event.passes(_ELASTIC):
        return Clue(
            "certain" if event.says("0-dim tensor") else "likely",
            "DeepSpeed's elastic layout slices all optimizer state, and cannot hold a scalar such "
            "as the step count of Adam or Adafactor.",
            advice="Set `elastic_checkpoint` to false in `zero_optimization`, or start it with "
            "`suresave run`, which then saves the plain layout.",
        )
    if event.says(r"loaded state dict (?:contains a parameter group|has a different number of)"):
        return Clue("certain", "The saved optimizer had other parameter groups than this one.")
    if event.says(_UNEVEN):
        return Clue("likely", "The saved state is of another optimizer, schedule or layout.")
    if event.says(r"checkpoint being loaded used a DP world size"):
        return Clue(
            "certain",
            "ZeRO's optimizer state was saved for another number of ranks.",
            advice="Resume with as many ranks as saved it, or convert it with ds_to_universal.py.",
        )
    if event.says(r"restore (?:optimizer|training) state but checkpoint contains only the model"):
        return Clue("certain", "The checkpoint was saved without the optimizer's state.")
    is_absent = search(r"optim|^opt(?:$|_state)", event.missing_key)
    if event.says(_LACKING) or (is_absent and _reads_a_checkpoint(event)):
        return Clue(
            "likely",
            "The checkpoint lacks a part of the optimizer's state.",
            overrides=("key-mismatch",),
        )
    if is_absent and not event.frames:
        return Clue("possible", "If a checkpoint was being read, it lacks the optimizer's state.")
    in_an_optimizer = event.ends_in(r"/optim\w*/\w+\.py::|/optimizer\.py::", depth=1)
    if search(_STATE_KEYS, event.missing_key) or (
        event.missing_key and in_an_optimizer and search(r"\b(?:state|group)\[", event.source)
    ):
        return Clue(
            "likely",
            "The state is not one that this kind of optimizer saved.",
            overrides=("key-mismatch",),
        )
    if event.says(r"If capturable=False, state_steps|state_steps.{0,60}singleton tensors"):
        return Clue("likely", "The restored step counts are not in the form that Adam needs.")
    in_a_step = event.ends_in(r"optim\w*/\w+\.py::.{0,80}(?:exp_avg|buf\.mul_|_foreach_)", depth=1)
    if in_a_step and event.says(r"size of (?:the )?tensor|shape|sizes do not match|device|type"):
        return Clue("likely", "The optimizer's state has other shapes or devices than the weights.")
    if event.says(
        r"exp_avg_sqs must have same dtype|Tensors of the same index must be on the same"
    ):
        return Clue(
            "possible", "Restored optimizer state may be on another device or of another dtype."
        )
    misfit = event.kind in ("KeyError", "IndexError", "AssertionError") or event.says(
        r"size of tensor a .{0,20} must match"
    )
    if misfit and event.ends_in(_STATE_FRAMES, depth=3):
        return Clue(
            "likely",
            "The error came from saving or restoring the optimizer's state.",
            overrides=("key-mismatch",),
        )
    if (
        event.kind
        and not event.os_error
        and event.ends_in(r"optim\w*(?:/\w+)?\.py::load_state_dict", depth=1)
    ):
        return Clue("possible", "The optimizer refused the state that it was given.", "fallback")
    return None


def _reads_a_checkpoint(event: Event) -> bool:
    """A config has an "optimizer" entry too."""
    if search(READS_A_CONFIG, event.source):
        return False
    return event.loading or bool(search(r"checkpoint|ckpt|state", event.source + event.missing_key))


def advise(log: Log) -> str:
    return sentences(
        "Resume with the same optimizer, parameter groups and frozen layers as the run that saved. "
        "If they must differ, load only the weights and start a new optimizer.",
        for_frameworks(
            log,
            deepspeed="`load_checkpoint(..., load_module_only=True)` does that.",
            lightning="`load_from_checkpoint` does that, in place of `ckpt_path`.",
            mmengine="`load_from` does that, without `resume`.",
        ),
    )
