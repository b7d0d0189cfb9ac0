"""Waits for `import torch`, and then protects this Python as far as it can be.

`suresave run` puts this file on PYTHONPATH, and `suresave enable` copies it into site-packages. Any
Python on the machine may run it, with or without suresave. So it uses only the standard library and
old syntax, imports nothing until torch is there, and never raises.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

# Once torch is there: "full", "basic" or "none", why it is no more, and how it can be.
outcome = None  # type: tuple[str, str, str] | None


def _is_first_in_run(name):
    # type: (str) -> bool
    """Leaves a file of that name in the run's folder, for the summary. False without a run."""
    import json

    try:
        folder = json.loads(os.environ["SURESAVE_RUN"])["ledger"]
        with open(os.path.join(folder, name), "xb") as marker:
            marker.write(os.fsencode(sys.executable))
    except (FileExistsError, KeyError):
        return False
    except Exception:
        pass
    return True


def _protect():
    # type: () -> None
    import zlib

    global outcome
    _is_first_in_run("torch")
    outcome = level, problem, cure = _start_the_best()
    if level == "none" and _is_first_in_run(
        "python-%08x" % zlib.crc32(os.fsencode(sys.executable))
    ):
        sys.stderr.write(
            "suresave: saves are not protected in %s, as %s. To protect them, %s.\n"
            % (sys.executable, problem, cure)
        )


def _start_the_best():
    # type: () -> tuple[str, str, str]
    import re

    torch = sys.modules["torch"]
    stock, version = getattr(torch, "save", None), str(getattr(torch, "__version__", ""))
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2]) or (2, 0)
    cure = "install suresave in a Python from 3.10 on, with torch 2.0 or later"
    if sys.version_info[:2] < (3, 10):
        problem = "it is Python %d.%d with torch %s" % (
            sys.version_info[0],
            sys.version_info[1],
            version,
        )
    elif release < (2, 0):
        problem = "its torch is %s" % version
    else:
        try:
            from suresave.integrations.installation import activate

            activate()
            return "full", "", ""
        except Exception as error:
            missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
            missing = "suresave" if missing == "suresave.integrations" else missing
            if missing and "." not in missing:
                problem, cure = "it lacks " + missing, "install suresave with that Python's pip"
            else:
                problem = "suresave failed to start (%r)" % error
                cure = "install suresave there again"
        if getattr(torch, "save", None) is not stock:  # it failed only after that
            return "full", "", ""
    if sys.version_info[:2] < (3, 8) or release < (1, 6):
        return "none", problem, cure
    try:
        _start_basic(problem, cure)
    except Exception as error:
        return "none", "%s, and basic protection failed to start (%r)" % (problem, error), cure
    return "basic", problem, cure


def _start_basic(problem, cure):
    # type: (str, str) -> None
    from importlib import util

    spec = util.spec_from_file_location(
        "suresave_basic", os.path.join(_HERE, "basic_protection.py")
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules.get(spec.name)
    if module is None:
        module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[spec.name] = module  # torch.compile imports a function's module by its name
    module.protect(sys.modules["torch"], problem, cure)


def _try_to_protect():
    # type: () -> None
    try:  # noqa: SIM105
        _protect()
    except Exception:
        pass


class _TorchWatcher(object):
    """A finder that lets the others find torch, and adds a step to its loading."""

    is_from_suresave = True

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch" or getattr(self, "searching", False):
            return None
        self.searching = True  # another hook may ask all finders in its turn
        try:
            for finder in sys.meta_path:
                find = getattr(finder, "find_spec", None)
                spec = find(name, path, target) if find else None
                if spec is not None:
                    return self.watch(spec)  # type: ignore[no-untyped-call]
        finally:
            self.searching = False
        return None

    def watch(self, spec):  # type: ignore[no-untyped-def]
        def exec_module(module):  # type: ignore[no-untyped-def]
            load(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _try_to_protect()

        try:
            load = spec.loader.exec_module
            spec.loader.exec_module = exec_module
        except AttributeError:  # a folder that only happens to be called torch
            pass
        return spec


def start():
    # type: () -> None
    """It takes the place of an earlier copy of this file, so a run's wins over that of `enable`."""
    sys.meta_path[:] = [each for each in sys.meta_path if not hasattr(each, "is_from_suresave")]
    if sys.modules.get("torch") is not None:
        _try_to_protect()
    else:
        sys.meta_path.insert(0, _TorchWatcher())


def _record_a_crash():
    # type: () -> None
    """For the launcher, which restarts no bug. Full protection keeps its own record."""
    try:
        # After Ctrl+C, an import here would keep Python from dying of that signal.
        has_crashed = isinstance(getattr(sys, "last_value", None), Exception)
        if not has_crashed or (outcome and outcome[0] == "full"):
            return
        import json
        import time
        import traceback

        lines = traceback.format_exception(sys.last_type, sys.last_value, sys.last_traceback)
        event = {"version": 1, "kind": "crashed", "time": time.time(), "pid": os.getpid()}
        event.update(traceback="".join(lines)[-30000:], without_torch=outcome is None)
        path = os.path.join(json.loads(os.environ["SURESAVE_RUN"])["ledger"], "events")
        with open(path, "ab", 0) as log:
            log.write((json.dumps(event) + "\n").encode())
    except Exception:
        pass


def _run_the_shadowed_one():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found,unused-ignore]  # noqa: F401
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise  # its own fault, which Python reports as it would without us
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    if "SURESAVE_RUN" in os.environ and sys.version_info[0] >= 3:
        # Only under the flags for resuming, as json and atexit are not imported yet.
        if '"resume": false, "resume_from": null' not in os.environ["SURESAVE_RUN"]:
            __import__("atexit").register(_record_a_crash)
        start()
    _run_the_shadowed_one()
elif __name__ == "_suresave_enabled":
    start()
