"""torch's other writers: TorchScript and `torch.export`."""

import io
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from suresave.protection import hooking, loads, pending
from suresave.protection.hooking import Call, Seam
from suresave.protection.protected_run import Run
from suresave.storage import memory, room, targets
from suresave.storage.targets import PathTarget

Hooks = list[tuple[Seam, Callable[[Run, Call], Any]]]

_SMALL_BYTES = 16 << 20
_COPIES_IN_A_BUFFER = 3  # while the stream grows, and its bytes are handed to Python


def patch_jit(jit: ModuleType, run: Run) -> Hooks:
    module = jit.RecursiveScriptModule
    return [
        (hooking.find(jit, "save", "m", "f"), _jit_save),
        (hooking.find(module, "save", "self", "f"), _module_save),
        *loads.watch_load(jit, run),
    ]


def patch_export(export: ModuleType, run: Run) -> Hooks:
    return [(hooking.find(export, "save", "ep", "f"), _export_save), *loads.watch_load(export, run)]


def _jit_save(run: Run, call: Call) -> Any:
    def as_bytes() -> memoryview:
        call.proceed(f=(buffer := io.BytesIO()))
        return buffer.getbuffer()

    return _save_script(run, call, call["m"], call["f"], as_bytes)


def _module_save(run: Run, call: Call) -> Any:
    def as_bytes() -> memoryview:
        return memoryview(call["self"].save_to_buffer(**options))

    options = call["kwargs"] if isinstance(call.get("kwargs"), dict) else {}
    return _save_script(run, call, call["self"], str(call["f"]), as_bytes)


def _save_script(
    run: Run, call: Call, module: Any, f: Any, as_bytes: Callable[[], memoryview]
) -> Any:
    """A write that fails in TorchScript's C++ aborts the process. So it gets a path only where
    there is ample room, or too little memory to build the file there.
    """
    from suresave.protection import file_saves
    from suresave.protection.file_saves import Save, Unprotectable
    from suresave.tensors import planning, walking

    if pending.is_own_call():  # one of these calls the other
        return call.proceed()
    state = _tensors_of(module)
    nbytes = walking.tensor_bytes(state)

    def prepare(shown: str) -> planning.Prepared:
        if targets.is_path(f) and nbytes > _SMALL_BYTES:
            target = targets.resolve_path(f)
            is_ample = isinstance(target, PathTarget) and not room.refusal_of(target, 2 * nbytes)
            if is_ample or memory.free_bytes() < _COPIES_IN_A_BUFFER * nbytes:
                raise Unprotectable("TorchScript writes it")
        try:
            return planning.prepare_bytes(as_bytes())
        except (RuntimeError, AttributeError, TypeError):  # its own call raises that again
            raise Unprotectable("TorchScript refuses it") from None

    return file_saves.redirect(run, Save(f, state, prepare, lambda to: call.proceed(f=to)))


def _tensors_of(module: Any) -> dict[str, Any]:
    """A frozen module has its weights as constants."""
    state: dict[str, Any] = {}
    with suppress(Exception):  # a function, or nothing that it would save
        state |= module.state_dict()
        state |= {} if state else module.code_with_constants[1].const_mapping
    return state


def _export_save(run: Run, call: Call) -> Any:
    from suresave.protection import file_saves
    from suresave.protection.file_saves import Save, Unprotectable

    def prepare(shown: str) -> Any:
        raise Unprotectable("torch.export writes it")

    program, save_to = call["ep"], lambda to: call.proceed(f=to)
    state = {**getattr(program, "state_dict", {}), **getattr(program, "constants", {})}
    return file_saves.redirect(run, Save(call["f"], state, prepare, save_to))
