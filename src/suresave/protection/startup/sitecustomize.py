"""Starts every Python process under `suresave run`, and protects it once it imports torch.

Any Python on the machine may run this, with or without suresave. So it uses only the standard
library and old syntax, imports nothing until torch is there, and never raises.
"""

import os
import sys


def _tell_once(problem, cure):
    # type: (str, str) -> None
    import json
    import zlib

    try:
        folder = json.loads(os.environ["SURESAVE_RUN"])["ledger"]
        name = "python-%08x" % zlib.crc32(os.fsencode(sys.executable))
        with open(os.path.join(folder, name), "xb") as marker:
            marker.write(os.fsencode(sys.executable))
    except FileExistsError:
        return
    except Exception:
        pass
    sys.stderr.write(
        "suresave: saves are not protected in %s, as %s. To protect them, %s.\n"
        % (sys.executable, problem, cure)
    )


def _protect():
    # type: () -> None
    version = str(getattr(sys.modules["torch"], "__version__", ""))
    if version.startswith(("0.", "1.")):
        _tell_once("its torch is %s" % version, "upgrade it to torch 2.0 or later")
    elif sys.version_info[:2] < (3, 10):
        _tell_once("it is Python %d.%d" % sys.version_info[:2], "use Python 3.10 or later")
    else:
        try:
            from suresave.integrations.installation import activate

            activate()
        except ImportError as error:
            missing = (error.name or "suresave").split(".")[0]
            _tell_once("it lacks " + missing, "install suresave with that Python's pip")
        except Exception as error:
            _tell_once("suresave failed to start (%r)" % error, "install suresave there again")


class _TorchWatcher(object):
    """A finder that lets the others find torch, and adds a step to its loading."""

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
                try:  # noqa: SIM105
                    _protect()
                except Exception:
                    pass

        try:
            load = spec.loader.exec_module
            spec.loader.exec_module = exec_module
        except AttributeError:  # a folder that only happens to be called torch
            pass
        return spec


def _run_the_shadowed_one():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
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
        sys.meta_path.insert(0, _TorchWatcher())
    _run_the_shadowed_one()
