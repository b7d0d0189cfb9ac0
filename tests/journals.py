"""Events as a journal holds them, for the tests of what renders them."""

import json

GB = 1_000_000_000


def event(kind, time=0, **fields):
    return {"version": 1, "kind": kind, "time": time, "pid": 7, **fields}


def saved(path, time=0, nbytes=GB, **fields):
    return event("saved", time, path=str(path), nbytes=nbytes, flaw="", **{"seconds": 2, **fields})


def of_mirror(kind, time=0, mirror="s3://b/run", **fields):
    return event(kind, time, mirror=mirror, folder="/w/out", **fields)


def lag(time, behind, since=None, **fields):
    fields |= {"since": time if since is None else since} if behind else {}
    return of_mirror("mirror-lag", time, behind=behind, nbytes=GB * bool(behind), **fields)


def mirrored(time, step, seconds=20, **fields):
    path = f"/w/out/step{step}.pt"
    return of_mirror("mirrored", time, path=path, nbytes=GB, seconds=seconds, step=step, **fields)


def lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()
