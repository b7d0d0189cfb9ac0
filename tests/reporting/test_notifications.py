"""Against servers of the test's own, on loopback."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import util

import pytest

from suresave.events import Event
from suresave.protection.run_log import RunLog
from suresave.reporting import notifications
from suresave.reporting.notifications import Notifier
from tests import rigs

SECRET = "hunter2"
needs_apprise = pytest.mark.skipif(not util.find_spec("apprise"), reason="needs Apprise")


class Service(ThreadingHTTPServer):
    """It answers with `code`, once `answers` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.code, self.answers, self.received, self.refused = 200, threading.Event(), [], []
        self.answers.set()
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}?rto=600"
        self.ntfy_url = f"ntfy://127.0.0.1:{self.server_port}/{SECRET}?mode=private"

    def text(self):
        return "\n".join(f"{each['title']}\n{each['message']}" for each in self.received)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, code = self.rfile.read(int(self.headers["Content-Length"])), self.server.code
        (self.server.received if code == 200 else self.server.refused).append(json.loads(body))
        self.server.answers.wait()
        self.send_response(code)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(notifications, "_POLL_SECONDS", 0.01)
    services = []

    def start():
        services.append(service := Service())
        threading.Thread(target=service.serve_forever, args=[0.01]).start()
        return service

    yield start
    for service in services:
        service.answers.set()
        service.shutdown()
        service.server_close()


def following(*urls):
    notifier, log = Notifier(urls), RunLog(None)
    notifier.start(log, "train.py")
    return notifier, lambda kind, **fields: log.record(Event(kind, 0, "", fields, time.time()))


@needs_apprise
def test_each_service_is_told_and_no_log_shows_its_secret(serve, caplog):
    caplog.set_level(1)
    plain, ntfy = serve(), serve()
    notifier, record = following(f" {plain.url}\r\n", ntfy.ntfy_url)
    record("crashed", traceback=SECRET)
    record("failed", path=f"s3://me:{SECRET}@bucket/a.pt", cause="disk-full")
    record("ended", status=1)
    notifier.finish()
    logging.getLogger("urllib3").debug("the program's own")
    for service in (plain, ntfy):
        assert service.received[-1]["title"] == f"train.py on {socket.gethostname()}: failed"
        assert "the disk is full" in service.text() and SECRET not in service.text()
    assert caplog.messages[-1] == "the program's own" and SECRET not in caplog.text


@needs_apprise
def test_a_hanging_or_absent_service_gets_one_line_and_delays_no_other(serve, caplog, monkeypatch):
    hanging, healthy = serve(), serve()
    hanging.answers.clear()
    threads = set(threading.enumerate())
    with socket.socket() as deaf:  # it holds a port, and does not listen
        deaf.bind(("127.0.0.1", 0))
        absent = f"json://127.0.0.1:{deaf.getsockname()[1]}/{SECRET}"
        notifier, record = following(hanging.url, absent, healthy.url)
        for count, kind in enumerate(("paused", "unpaused"), 1):
            record(kind, path="a.pt")
            rigs.wait_until(lambda n=count: len(healthy.received) == n and hanging.received)
        monkeypatch.setattr(notifications, "_FINISH_SECONDS", 0.1)
        rigs.wait_until(lambda: "URL 2 of 3" in caplog.text)
        notifier.finish()
    assert [caplog.text.count(f"URL {number} of 3 refused") for number in (1, 2)] == [1, 1]
    # Python would wait for any other at its exit.
    assert {each for each in threading.enumerate() if not each.daemon} <= threads
    assert SECRET not in caplog.text


@needs_apprise
def test_what_a_service_has_refused_is_sent_again(serve, monkeypatch):
    monkeypatch.setattr(notifications, "_FIRST_RETRY_SECONDS", 0.01)
    (service := serve()).code = 503
    notifier, record = following(service.url)
    record("paused", path="a.pt")
    record("unpaused", path="a.pt")
    rigs.wait_until(lambda: service.refused and "going on" in service.refused[-1]["title"])
    service.code = 200
    rigs.wait_until(lambda: service.received)
    notifier.finish()
    [both] = service.received
    assert "There is room again" in both["message"] and "Before that: Paused" in both["message"]


@needs_apprise
@pytest.mark.parametrize("url", ["", SECRET, f"json://me:{SECRET}@/"])
def test_a_bad_url_is_refused_unseen(url, caplog):
    caplog.set_level(1)
    with pytest.raises(ValueError, match="does not accept the URL") as refusal:
        Notifier([url])
    assert SECRET not in str(refusal.value) + caplog.text and refusal.value.__context__ is None


def test_without_apprise_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    Notifier([])
    with pytest.raises(ValueError, match=r"pip install .suresave\[notify\]"):
        Notifier(["json://127.0.0.1:1"])


@needs_apprise
@pytest.mark.slow
@pytest.mark.parametrize("words", [[SECRET], ["json://127.0.0.1:1", f"json://127.0.0.1/{SECRET}"]])
def test_a_usage_error_comes_before_the_trainer_and_shows_no_url(words, tmp_path):
    result = rigs.run_protected(tmp_path, "print('ran')", "--notify", *words, expect=2)
    assert result.stdout == "" and SECRET not in result.stderr


TRAINER = """
    import logging, os, torch
    logging.basicConfig(level=1, filename=os.environ["LOG"])
    {install}
    logging.info("%s", os.environ)
    for step in (1, 2):
        weight = torch.full((500_000,), [1.0, float("nan")][step - 1])
        torch.save({{"weight": weight}}, f"step{{step}}.pt")
    raise KeyError
"""


@needs_apprise
@rigs.linux_only
@pytest.mark.slow
@pytest.mark.parametrize("door", ["run", "install"])
def test_a_real_pause_its_end_nan_and_the_end_reach_a_person(door, serve, small_disk, tmp_path):
    service, disk, output = serve(), small_disk(8), tmp_path / "output"
    filler = rigs.fill(disk)
    install = f"import suresave; suresave.install(notify={service.ntfy_url!r})"
    source = TRAINER.format(install=install * (door == "install"))
    script = rigs.write_script(tmp_path, source)
    output.mkdir()
    environment = {**os.environ, "LOG": str(output / "log"), "XDG_STATE_HOME": str(output)}
    launcher = ["-m", "suresave", "run", "--notify", service.ntfy_url] * (door == "run")
    command = [sys.executable, *launcher, script]
    process = subprocess.Popen(
        command, cwd=disk, env=environment, stderr=subprocess.PIPE, text=True
    )
    try:
        rigs.wait_until(lambda: service.received or process.poll() is not None)
        assert "no room for step1.pt (2.0 MB needed, 0 bytes free)" in service.text()
    finally:
        filler.unlink()
        result = rigs.finish(process)
    assert (result.returncode, "was not sent" in result.stderr) == (1, False)
    assert "There is room again" in service.text()
    assert f"NaN or infinite values in {disk / 'step2.pt'}" in service.text()
    end = service.received[-1]
    assert end["title"].startswith("train.py (") and end["title"].endswith(": failed")
    assert f"The last good checkpoint is {disk / 'step1.pt'} (2.0 MB" in end["message"]
    written = [path.read_text() for path in output.rglob("*") if path.is_file()]
    assert "SURESAVE_RUN" in "".join(written) and SECRET not in "".join(written) + result.stderr


@needs_apprise
@rigs.posix_only
@pytest.mark.slow
def test_a_hanging_service_holds_up_neither_a_restart_nor_the_exit(serve, tmp_path):
    hanging, healthy = serve(), serve()
    hanging.answers.clear()
    source = """
        import os, signal
        if not os.path.exists("was killed"):
            open("was killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    flags = "--restarts", 1, "--notify", hanging.url, "--notify", healthy.url
    result = rigs.run_protected(tmp_path, source, *flags)
    assert result.stderr.count("was not sent") == 1 and SECRET not in result.stderr
    assert "Restart 1, as the trainer failed: killed by SIGKILL" in healthy.text()
    assert healthy.received[-1]["title"].endswith(": finished")
