"""Two hosts on one machine. Each has its own name, network, processes and state folder.

They share the disk, as over NFS, and a cable that leads nowhere else.
"""

import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests import rigs

ADDRESSES = "10.77.0.1", "10.77.0.2"
CABLE = "cable"


@dataclass(frozen=True)
class Host:
    number: int
    init: psutil.Process
    home: Path

    @property
    def enter(self):
        """What to put before a command."""
        return ["nsenter", f"--target={self.init.pid}", "--net", "--uts", "--pid", "--mount"]

    @property
    def variables(self):
        own = {"TMPDIR": str(self.home), "XDG_STATE_HOME": str(self.home)}
        return own | {"GLOO_SOCKET_IFNAME": CABLE}

    def run(self, *command):
        subprocess.run([*self.enter, *map(str, command)], check=True)


@contextmanager
def two_hosts(folder):
    rigs.require_root("unshare", "nsenter", "ip", "mount")
    names = folder / "hosts"
    lines = [f"{a} host{n}\n::ffff:{a} host{n}\n" for n, a in enumerate(ADDRESSES)]
    names.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    with ExitStack() as stack:
        first, second = hosts = [stack.enter_context(_host(n, folder)) for n in range(2)]
        ends = [("name", CABLE, "netns", str(host.init.pid)) for host in (first, second)]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.run("hostname", f"host{host.number}")
            host.run("mount", "--bind", names, "/etc/hosts")
            host.run("ip", "address", "add", f"{address}/24", "dev", CABLE)
            for link in ("lo", CABLE):
                host.run("ip", "link", "set", link, "up")
        yield hosts


@contextmanager
def _host(number, folder):
    (home := folder / f"host{number}").mkdir()
    spaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    init = ["sh", "-c", "echo up; read -r never"]  # a shell reaps the orphans
    with psutil.Popen(["unshare", *spaces, *init], stdin=-1, stdout=-1) as holder:
        try:
            rigs.require(holder.stdout.readline(), "cannot make namespaces")
            yield Host(number, holder.children()[0], home)
        finally:
            holder.kill()
