"""A machine with a mirror, whose looks and uploads the test makes happen one by one."""

import itertools
import json
import os
import shutil
import threading
import time
from pathlib import Path

import torch

from suresave import events
from suresave.mirror import mirroring
from suresave.mirror.mirroring import Mirror
from suresave.mirror.remote import Taken

_CALLS = ("stat", "list", "read_into", "put", "copy", "move", "delete", "sweep")
_numbers = itertools.count()
_clock = itertools.count(time.time_ns() - 10**13, 10**7)


class Lost(BaseException):
    """The machine is gone."""


class Machine:
    def __init__(self, top, url=None, folder=None):
        self.url = url or top / "mirror"
        self.folder = folder or top / f"machine{next(_numbers)}" / "out"
        self.mirror = Mirror(str(self.folder), self.url)
        self.mirror._keep_looking = lambda sync: None
        self.store = self.mirror._store

    def start(self):
        try:
            self.mirror._open()
        finally:
            self.mirror._election.resign()
        self.sync = self.mirror._sync
        return self

    def save(self, name, step, *, size=100, **more):
        weight = torch.full((size,), float(step))
        self.write(name, lambda file: torch.save({"step": step, "w": weight, **more}, file))

    def write(self, name, contents):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(new := path.with_name(".new"), "wb") as file:
            contents(file) if callable(contents) else file.write(contents.encode())
        os.utime(new, ns=(now := next(_clock), now))  # a file system's own ticks are too coarse
        os.replace(new, path)

    def save_trainer_folder(self, step, best=None, size=100):
        name = f"checkpoint-{step}"
        for part in ("pytorch_model.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"):
            self.save(f"{name}/{part}", step, size=size)
        state = {"global_step": step, "best_model_checkpoint": best and f"/old/checkpoint-{best}"}
        self.write(f"{name}/trainer_state.json", json.dumps(state))

    def rotate(self, name, kind="rotated"):
        path = self.folder / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.tell(kind, path=str(path))

    def tell(self, kind, **details):
        self.mirror.reports.tell(events.Event(kind, 0, "", details, time.time()))

    def catch_up(self, phase="running"):
        self.sync.look(phase)
        while self.sync.work() is not None:
            pass
        return self

    def upload_one(self):
        self.sync.look()
        self.sync.work()

    def intercept(self, before):
        """`before(number, name, arguments)` comes first at each request to the store."""
        counter, inner = itertools.count(), threading.local()

        def wrap(name, call):
            def intercepted(*arguments, **options):
                if getattr(inner, "is_inside", False):
                    return call(*arguments, **options)
                before(next(counter), name, arguments)
                inner.is_inside = True
                try:
                    result = call(*arguments, **options)
                    return list(result) if name == "list" else result
                finally:
                    inner.is_inside = False

            return intercepted

        for name in _CALLS:
            setattr(self.store, name, wrap(name, getattr(self.store, name)))

    def is_taken(self):
        try:
            self.catch_up()
        except Taken:
            return True
        return False

    def names(self):
        return names_in(self.folder)

    def steps(self):
        """By file, as plain torch.load reads them."""
        paths = (p for p in self.folder.rglob("*") if p.suffix in (".pt", ".pth", ".bin", ".ckpt"))
        return {p.relative_to(self.folder).as_posix(): torch.load(p)["step"] for p in paths}


def names_in(folder):
    return sorted(path.name for path in Path(folder).glob("*") if path.name[0] != ".")


def words_of(heard, kind):
    return "\n".join(event.message for event in heard if event.kind == kind)


def pause(seconds):
    time.sleep(seconds)
    return True


def started(folder, url):
    """With its own threads."""
    mirror = mirroring.Mirror(str(folder), url)
    assert mirror.start(pause)
    return mirror
