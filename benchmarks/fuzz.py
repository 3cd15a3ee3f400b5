"""Coverage-guided fuzzing of the parsers for telemetry, messages and checkpoints. Needs atheris.

    python -m benchmarks.fuzz [--minutes N] [TARGET ...]

A find is an exception other than the parser's own refusal, a signal, an input that takes over 5 s of CPU, or
over 2.5 GB of memory. The run goes on after each, and keeps one input for each place that failed in
benchmarks/scratch/fuzz/TARGET/finds. `--again FILE TARGET` runs one of them.
"""

import argparse
import hashlib
import json
import logging
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

SCRATCH = Path(__file__).parent / "scratch/fuzz"
TARGETS = ("telemetry", "host", "messages", "recordings", "incidents", "checkpoints")
_PACKAGES = ["hoplens", "hoplens_schemas", "hoplens_collectors", "hoplens_streams"]
_HANG_S = 5


class Hang(BaseException):
    """Not an Exception, so that no parser takes it for bad input."""


def _compiled_modules() -> list[str]:
    """Numba reads their bytecode, and would not understand the probes."""
    root, names = Path(__file__).parents[1], []
    for package in (root / "hoplens", *root.glob("*/hoplens_*/")):
        for file in package.rglob("*.py"):
            parts = file.relative_to(package.parent).with_suffix("").parts
            if {"packets", "simulator", "jit"} & set(parts) or "hoplens_schemas.jit" in file.read_text():
                names.append(".".join(parts))
    return names


def fuzz(name: str, seconds: int) -> None:
    """One run of libFuzzer, for so many CPU seconds, which ends the process."""
    import atheris

    with atheris.instrument_imports(include=_PACKAGES, exclude=_compiled_modules()):
        from benchmarks.support import fuzz_targets

    folder = SCRATCH / name
    target = fuzz_targets.TARGETS[name](folder / "work")
    for seed in target.seeds():
        target.run(seed)
        (folder / "corpus" / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def interrupt(*_: object) -> None:
        raise Hang

    def run(data: bytes) -> None:
        if time.process_time() > until_s:
            signal.raise_signal(signal.SIGUSR1)  # libFuzzer prints its counts, and exits.
        signal.setitimer(signal.ITIMER_VIRTUAL, _HANG_S)
        try:
            target.run(data)
        except (Exception, Hang) as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != "interrupt"]
            ours = [frame for frame in ours if "site-packages" not in frame.filename]
            find = folder / f"finds/{type(error).__name__}-{Path(ours[-1].filename).stem}-{ours[-1].lineno}"
            if not find.exists() or len(data) < find.stat().st_size:
                find.write_bytes(data)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        rng = random.Random(seed)
        return target.change(data, rng)[:max_size] if rng.random() < 0.5 else atheris.Mutate(data, max_size)

    signal.signal(signal.SIGVTALRM, interrupt)
    until_s = time.process_time() + seconds
    options = {"artifact_prefix": f"{folder}/finds/", "print_final_stats": 1}
    options |= {"max_len": target.max_bytes, "rss_limit_mb": 2500, "timeout": 300, "report_slow_units": 300}
    flags = [f"-{key}={value}" for key, value in options.items()]
    atheris.Setup([name, str(folder / "corpus"), *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def campaign(name: str, minutes: float) -> str:
    """Fuzz until that much CPU time is spent, starting again after a crash. Returns the table's row."""
    folder = SCRATCH / name
    for part in ("corpus", "finds", "work"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    inputs, before_s = 0, _children_cpu_s()
    while (left := round(60 * minutes - (_children_cpu_s() - before_s))) > 0:
        command = [sys.executable, "-m", "benchmarks.fuzz", "--child", json.dumps([name, left])]
        with (folder / "log").open("w") as log:
            status = subprocess.run(command, stdout=log, stderr=log).returncode
        counts = [
            line for line in (folder / "log").read_text(errors="replace").split("\n") if "_units:" in line
        ]
        if not counts:
            sys.exit(f"{name} ended with status {status} and no statistics; see {folder / 'log'}")
        inputs += int(counts[0].split()[-1])
    finds = ", ".join(sorted(path.name for path in (folder / "finds").iterdir()))
    return f"| {name} | {(_children_cpu_s() - before_s) / 60:.1f} | {inputs:,} | {finds or 'none'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"Default: {' '.join(TARGETS)}")
    parser.add_argument("--minutes", type=float, default=0.5, help="Of CPU time, for each target")
    parser.add_argument("--again", type=Path, metavar="FILE")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no target is called {min(unknown)}")
    logging.disable()
    if options.child:
        fuzz(*json.loads(options.child))
    elif options.again:
        from benchmarks.support import fuzz_targets

        with tempfile.TemporaryDirectory() as scratch:
            for name in options.targets:
                fuzz_targets.TARGETS[name](Path(scratch)).run(options.again.read_bytes())
    else:
        print("| Target | CPU minutes | Inputs | Finds |\n|---|---|---|---|", flush=True)
        for name in options.targets or TARGETS:
            print(campaign(name, options.minutes), flush=True)
        sys.exit(any(any((SCRATCH / name / "finds").iterdir()) for name in options.targets or TARGETS))


if __name__ == "__main__":
    main()
