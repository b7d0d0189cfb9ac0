"""Starts the scripts of the tests of DeepSpeed and ColossalAI, and reads what they record."""

import json
import re
from collections import defaultdict
from pathlib import Path
from textwrap import dedent

import pytest

from tests import rigs, trainers

SCRIPTS = Path(__file__).parent / "frameworks" / "scripts"
_NOTICE = re.compile(r"suresave: (.*(?:\n {10}.*)*)")


def start(environment, folder, imports, source, *arguments, **options):
    """`imports` are from the modules in SCRIPTS. Earlier results are dropped."""
    (temp := folder / "temp").mkdir(exist_ok=True)
    (folder / "results").write_text("")
    script = rigs.write_script(folder, f"from forked_ranks import *\n{imports}\n{dedent(source)}")
    env = {
        "PYTHONPATH": str(SCRIPTS),
        "RESULTS": str(folder / "results"),
        "TMPDIR": str(temp),
        "TORCHDYNAMO_DISABLE": "1",  # else DeepSpeed takes seconds to import a compiler
    }
    return trainers.Job(environment, script, *arguments, cwd=folder, env=env, **options)


def run(environment, folder, imports, source, *arguments, fails=False, **options):
    """Returns the output and the results."""
    with start(environment, folder, imports, source, *arguments, **options) as job:
        assert (job.wait() != 0) == fails
        print(job.output)  # shown if the test fails later
        return job.output, results(folder)


def results(folder):
    """For each name, the values in the order of the ranks."""
    found = defaultdict(dict)
    for name, rank, value in map(json.loads, (folder / "results").read_text().splitlines()):
        found[name][rank] = value
    return {name: [values[rank] for rank in sorted(values)] for name, values in found.items()}


def notices(output):
    """What suresave said, with each notice on one line."""
    return [" ".join(each.split()) for each in _NOTICE.findall(output)]


def rehearsed_bytes(text):
    return float(re.search(r"A checkpoint takes ([\d.]+) MB", text)[1]) * rigs.MB


def about(*paths):
    """The size of these files and folders, as near as a notice gives it."""
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return pytest.approx(sum(file.stat().st_size for file in files), rel=0.04)


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
