"""hoplens as its users install it, away from the checkout. The dependencies are this environment's."""

import os
import shutil
import subprocess
import sys

from tests.support import needs


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, needs.ROOT)
    return next(folder.glob("*.whl"))


def from_git(folder):
    git = needs.program("git")
    shutil.copytree(
        needs.ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv", "tests", ".*_cache", "hoplens-*")
    )
    run(git, "init", "-q", folder)
    run(git, "-C", folder, "add", "-A")
    run(
        git,
        "-C",
        folder,
        "-c",
        "user.name=hoplens",
        "-c",
        "user.email=hoplens@example.org",
        "commit",
        "-qm",
        "Copy",
    )
    return f"git+file://{folder}"


def installed(source, folder):
    """Where it is, and the packages' files."""
    target = folder / "installed"
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target)
    run(sys.executable, "-m", "pip", "install", *options, source(folder / "source"))
    files = (file for file in target.glob("hoplens*/**/*") if file.is_file() and "dist-info" not in str(file))
    return target, {file.relative_to(target): file.read_bytes() for file in files}


def test_demo_works_from_a_wheel_and_git_installs_the_same_files(tmp_path):
    target, files = installed(from_wheel, tmp_path / "wheel")
    assert files
    assert installed(from_git, tmp_path / "git")[1] == files
    # With -S the editable install's paths are not added, so only the installed copy can be found.
    path = os.pathsep.join([str(target), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    output = run(
        sys.executable,
        "-S",
        target / "bin" / "hoplens",
        "demo",
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert "slow_replica" in output
