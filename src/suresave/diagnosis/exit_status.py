"""What an exit status tells of a process that left no traceback."""

import signal

from suresave import phrasing

_SHELL_SIGNAL_BASE = 128  # a shell in between reports signal N as 128 + N
_LESS_MEMORY = (
    "Use fewer DataLoader workers, keep less in memory or offload less to it, or ask for more."
)
_NATIVE_CRASH = (
    "That is a crash in native code, such as torch, a driver or an extension. Set "
    "PYTHONFAULTHANDLER=1 to see which line of Python was running."
)
_BY_SIGNAL = {
    "SIGTERM": "Something asked it to stop: a scheduler's time limit, a preemption or a person.",
    "SIGHUP": "Its terminal or SSH session closed. Start long runs under nohup or tmux.",
    "SIGXCPU": "It used up its CPU time. See `ulimit -t`.",
    "SIGXFSZ": "It wrote a file larger than its limit [file-too-large]. See `ulimit -f`.",
    "SIGBUS": "Memory that it had mapped went away: /dev/shm is full (raise Docker's --shm-size), "
    "or a mapped file was cut short or lost its storage.",
    "SIGABRT": "Native code gave up, and usually says why just above. NCCL's watchdog ends a "
    "process in this way when a collective times out.",
    "SIGSEGV": _NATIVE_CRASH,
    "SIGFPE": _NATIVE_CRASH,
    "SIGILL": "It ran an instruction that this CPU lacks: a package was built for another one.",
}
_OUT_OF_COMMIT = f"Windows had no memory left [host-memory]. Enlarge the page file. {_LESS_MEMORY}"
_BY_NTSTATUS = {
    0xC0000005: f"an access violation. {_NATIVE_CRASH} Too small a page file causes it too.",
    0xC0000006: "an in-page error. A mapped file's disk or share failed [storage-lost].",
    0xC0000017: f"no memory. {_OUT_OF_COMMIT}",
    0xC000012D: f"the commit limit. {_OUT_OF_COMMIT}",
    0xC000001D: "an illegal instruction. A package was built for another CPU.",
    0xC00000FD: "a stack overflow. Pickling a very deeply nested object can cause one.",
    0xC0000135: "a missing DLL. Reinstall the package that it was importing.",
    0xC0000374: f"a corrupted heap. {_NATIVE_CRASH}",
    0xC0000409: f"an abort. {_NATIVE_CRASH}",
}
_NTSTATUS_ERROR = 0xC0000000
NTSTATUS_CONTROL_C = 0xC000013A


def explain(returncode: int, oom_kills: int | None) -> str | None:
    if returncode == 0:
        return None
    if (status := returncode & 0xFFFFFFFF) >= _NTSTATUS_ERROR and not -256 < returncode < 0:
        return _windows_crash(status) if status < 0xD0000000 else None
    name = signal_name(returncode)
    ended = f"The process was killed by {name}."
    if returncode > 0:
        ended = f"The exit code {returncode} is how a shell reports death by {name}."
    if name == "SIGKILL":
        return f"{ended} {_who_killed(oom_kills)}"
    if name in ("SIGINT", "SIGPIPE"):  # the user's own Ctrl+C, or `| head`
        return None
    if name in _BY_SIGNAL:
        return f"{ended} {_BY_SIGNAL[name]}"
    if oom_kills:
        return (
            f"While it ran, the kernel's OOM killer struck {phrasing.count(oom_kills, 'time')}. If "
            f"that hit a worker or a rank, memory ran out [host-memory]. {_LESS_MEMORY}"
        )
    return ended if returncode < 0 else None


def signal_name(returncode: int) -> str | None:
    number = -returncode if returncode < 0 else returncode - _SHELL_SIGNAL_BASE
    if number == 9:  # Windows has no name for it, but Docker and WSL report it there
        return "SIGKILL"
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}" if returncode < 0 else None


def _who_killed(oom_kills: int | None) -> str:
    if oom_kills:
        return (
            "The kernel's OOM killer struck while it ran, so the machine or the container almost "
            f"certainly ran out of memory [host-memory]. {_LESS_MEMORY}"
        )
    if oom_kills is None:
        return (
            "Most often memory ran out [host-memory], which the system's log would show; a "
            "scheduler's time limit and `kill -9` look the same."
        )
    return (
        "The kernel's OOM killer did not do it. That leaves a scheduler's limit, a daemon such as "
        "systemd-oomd or earlyoom, or `kill -9`."
    )


def _windows_crash(status: int) -> str | None:
    if status == NTSTATUS_CONTROL_C:
        return None
    if status in _BY_NTSTATUS:
        return f"The process ended with 0x{status:08X}: {_BY_NTSTATUS[status]}"
    return f"The process ended with 0x{status:08X}. {_NATIVE_CRASH}"
