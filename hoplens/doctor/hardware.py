"""One sample of each source that `collect host` would read on this machine."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hoplens.doctor.findings import Finding
from hoplens.host_names import host_names
from hoplens_collectors.telemetry.sources import host_runners
from hoplens_schemas.site import Site

_found = partial(Finding, "hardware")
_ADVICE = "`hoplens collect host` goes on without it; see docs/reference/telemetry.md for its needs."


def check_hardware(root: Path, node: str | None, site: Site) -> Iterator[Finding]:
    name, scheduler_name = host_names(site, node)
    runners = host_runners(str(root.absolute()).rstrip("/"), name, scheduler_name, site.telemetry)
    for runner in runners:
        runner.start()
    deadline = time.monotonic() + site.telemetry.timeout_s
    working = []
    for runner in runners:
        outcome = runner.wait(deadline - time.monotonic())
        runner.close()
        if outcome is None or outcome.status == "timeout":
            yield _found("warn", f"{runner.name}: no answer in {site.telemetry.timeout_s:g} s", _ADVICE)
        elif outcome.status == "failed":
            yield _found("warn", f"{runner.name}: {outcome.error}", _ADVICE)
        elif outcome.status == "absent":
            yield _found("note", f"{runner.name}: {outcome.error}")
        else:
            working.append(runner.name)
    if working:
        yield _found("ok", f"node {name} can report {', '.join(working)}")
