"""Finds the root cause in a crash log.

    bytes -> log_reader -> normalizing -> parsing -> rules -> reasoning -> explanation

Every trainer under `suresave run` imports this file, so it imports the rest only on a crash.
"""


def explain_text(text: str) -> str | None:
    """A short explanation of a formatted traceback, or None if it shows no known cause."""
    from suresave.diagnosis import explanation, reasoning

    findings = reasoning.diagnose_text(text).findings
    return explanation.brief(findings) if findings else None


def explain_error(error: BaseException) -> str | None:
    """The same for an exception. If one in its chain is suresave's, its `cause` decides."""
    from suresave.diagnosis import explanation, reasoning

    findings = reasoning.diagnose_error(error)
    return explanation.brief(findings) if findings else None


def explain_exit(returncode: int, *, oom_kills: int | None) -> str | None:
    """What can be known of a process that died without a traceback; None for an ordinary exit.

    A negative `returncode` is a POSIX signal and a large one a Windows NTSTATUS. `oom_kills` is
    how far the kernel's count of OOM kills rose while the process ran, None if that is unknown.
    """
    from suresave.diagnosis import exit_status

    return exit_status.explain(returncode, oom_kills)
