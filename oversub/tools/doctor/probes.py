"""Runs each check in a process of its own, so that a driver that crashes or a disk that hangs is
a finding, and not the end of the examination."""

import contextlib
import dataclasses
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from typing import IO, Any

from oversub.config.settings import DECLARED, OPTIONS, Settings
from oversub.tools.doctor.findings import Finding, problem

_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from oversub.tools.doctor.probes import serve; serve(sys.argv[1])"
)
# A process that is stuck inside the kernel outlives SIGKILL.
_TIME_TO_DIE = 2


@dataclasses.dataclass(frozen=True)
class Prober:
    settings: Settings
    timeout: float

    def run(
        self, name: str, cure: str, check: Callable[..., Iterable[Finding]], *arguments: Any
    ) -> list[Finding]:
        """What `check(settings, *arguments)` found, and a problem if it did not finish."""
        with _memory_file() as answers, _memory_file() as output:
            request = {
                "check": [check.__module__, check.__name__],
                "arguments": arguments,
                "settings": self.settings.as_text(),
                "answers": answers.fileno(),
            }
            failure = self._wait_for(json.dumps(request), answers, output)
            found = [Finding(**json.loads(line)) for line in _lines(answers)]
            if failure:
                last_line = "".join(f": {line.strip()}" for line in _lines(output)[-1:])
                found.append(problem(name, f"the check {failure}{last_line}", cure))
        return found

    def _wait_for(self, request: str, answers: IO[bytes], output: IO[bytes]) -> str | None:
        try:
            child = subprocess.Popen(
                [sys.executable, "-c", _CHILD, request, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[answers.fileno()],
                env=_environment(),
            )
        except OSError as error:
            return f"could not be started ({error.strerror})"
        try:
            status = child.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return f"did not finish in {self.timeout:g} s"
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_TIME_TO_DIE)
        if status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        return "failed" if status else None


def serve(text: str) -> None:
    """The child's side."""
    request = json.loads(text)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    module, name = request["check"]
    check = getattr(importlib.import_module(module), name)
    given = {key: DECLARED[key].read(text, key) for key, text in request["settings"].items()}
    for finding in check(Settings.of(given), *request["arguments"]):
        os.write(request["answers"], f"{json.dumps(dataclasses.asdict(finding))}\n".encode())


def _environment() -> dict[str, str]:
    """Whatever the user's settings, and whatever launch we are inside, a check starts without
    oversub, and cannot come to use managed memory."""
    ours = {each.variable for each in OPTIONS.values()}
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in ours and not name.startswith("_OVERSUB_")
    }
    return kept | {"OVERSUB_MEMORY": "paged"}


def _memory_file() -> IO[bytes]:
    """Unlike a pipe it never fills, and unlike a temporary file it needs no working disk."""
    return open(os.memfd_create("oversub-doctor"), "w+b")


def _lines(file: IO[bytes]) -> list[str]:
    file.seek(0)
    return [line for line in file.read().decode(errors="replace").split("\n") if line.strip()]
