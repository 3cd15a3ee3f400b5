"""Running the command line as a user does."""

import json
import os
import subprocess
import sys

import typer.main

from hoplens.cli import build_app


def hoplens(*args, stdin=None, env=None, cwd=None, timeout=300):
    """Run `hoplens ARGS`. The result's stdout and stderr are text; stdin is bytes."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("HOPLENS_")}
    done = subprocess.run(
        [sys.executable, "-m", "hoplens", *map(str, args)],
        input=stdin or b"",
        capture_output=True,
        env=clean | {"COLUMNS": "160"} | (env or {}),
        cwd=cwd,
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def query(db, text, env=None):
    done = hoplens("sql", "--db", db, "--format", "JSONEachRow", text, env=env)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def parse(arguments):
    """The parameters of a command line, which is not run. A wrong one raises."""
    command, arguments = typer.main.get_command(build_app()), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command.make_context("hoplens", arguments).params
