"""Events as a journal holds them, for the tests of what renders them."""

import json

GB = 1_000_000_000


def event(kind, time=0, **fields):
    return {"version": 1, "kind": kind, "time": time, "pid": 7, **fields}


def saved(path, time=0, nbytes=GB, **fields):
    return event("saved", time, path=str(path), nbytes=nbytes, flaw="", **{"seconds": 2, **fields})


def lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()
