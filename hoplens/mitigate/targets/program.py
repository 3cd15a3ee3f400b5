"""Running a program: no shell, few environment variables, bounded in time."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence

from hoplens.mitigate.targets.base import TargetError

_ALWAYS_PASSED = ("PATH", "HOME", "LANG")
_KEPT_BYTES = 1 << 16
_SHOWN = 300


def run(words: Sequence[str], variables: Sequence[str], timeout_s: float, given: bytes = b"") -> str:
    """The end of its output, if it exits 0."""
    env = {name: os.environ[name] for name in (*_ALWAYS_PASSED, *variables) if name in os.environ}
    # With files in place of pipes, a child that it leaves running cannot hold up the wait.
    with contextlib.ExitStack() as files:
        try:
            stdin, output = (files.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            stdin.write(given)
            stdin.seek(0)
            process = subprocess.Popen(
                words, stdin=stdin, stdout=output, stderr=output, env=env, start_new_session=True
            )
        except OSError as error:
            raise TargetError(f"cannot run {words[0]}: {error.strerror}") from error
        try:
            code = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            message = f"{words[0]} was killed after {timeout_s:g} s"
            raise TargetError(message, retry=False, in_doubt=True) from None
        output.seek(max(0, output.seek(0, os.SEEK_END) - _KEPT_BYTES))
        text = output.read(_KEPT_BYTES).decode(errors="replace")
    if code < 0:
        raise TargetError(f"{words[0]} was ended by signal {-code}", retry=False, in_doubt=True)
    if code:
        raise TargetError(f"{words[0]} exited {code}: {text[-_SHOWN:]}")
    return text
