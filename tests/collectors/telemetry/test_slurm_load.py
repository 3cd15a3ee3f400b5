"""What `collect host --slurm` asks of the controller."""

import os
import re
import subprocess

from hoplens_collectors.jobs.squeue import slurm_jobs
from hoplens_schemas.site.telemetry import Telemetry
from tests.support import machines, needs
from tests.support.targets import Slurm
from tests.support.telemetry import check, take


def program(folder, monkeypatch, name, script):
    machines.write(folder, {f"bin/{name}": f"#!/bin/sh\n{script}"})
    (folder / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")


def test_a_real_controller_is_never_asked_for_all_jobs(tmp_path, monkeypatch):
    with Slurm(tmp_path) as slurm:
        inside = slurm.launch().scontrol[:-1]
        monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
        for name in ("squeue", "sacct"):
            program(tmp_path, monkeypatch, name, f'exec {" ".join(inside)} {needs.program(name)} "$@"')

        def run(*command):
            return subprocess.run([*inside, *command], check=True, capture_output=True, text=True).stdout

        for node in ("gpu-1", "gpu-2"):
            run(
                "salloc",
                "--no-shell",
                "--wait-all-nodes=0",
                "-pall",
                f"--nodelist={node}",
                f"--job-name=on {node}",
            )
        # As slurmstepd shows on the node.
        machines.write(tmp_path, {"proc/9/comm": "slurmstepd", "proc/9/cmdline": "slurmstepd: [2.extern]"})
        tracker = slurm_jobs("gpu-2", Telemetry(timeout_s=60), str(tmp_path))
        [job] = take(tracker, "id").values()
        check(job, id="2", name="on gpu-2", state="running", end=None)
        assert (tracker(), tracker()) == ([], [])
        asked = dict(re.findall(r"(REQUEST_JOB_INFO\w*) .*?count:(\d+)", run("sdiag")))
        assert asked == {"REQUEST_JOB_INFO_SINGLE": "1"}

        machines.write(tmp_path, {"proc/9/comm": "slurmd", "proc/9/cmdline": ""})
        assert tracker() == []
        run("scancel", "2")
        # Without a slurmd to confirm the end, the job stays in this state.
        [job] = take(tracker, "id").values()
        assert (job["state"], job["end"] >= job["start"]) == ("completing", True)


def test_where_slurms_processes_are_hidden_a_longer_list_is_asked_for_less_often(
    tmp_path, monkeypatch, clock
):
    rows = (f"||{n}|{n}|RUNNING|1700000000||g{n}||me|gpu|a" for n in range(1, 1001))
    machines.write(tmp_path, {"jobs": "\n".join(rows)})
    program(tmp_path, monkeypatch, "squeue", f'echo "$@" >> {tmp_path}/asked; cat {tmp_path}/jobs')
    tracker = slurm_jobs("g7", Telemetry(timeout_s=60), str(tmp_path))
    for _ in range(5):
        tracker()
        clock(60)
    assert list(tracker.ids) == ["7"]
    assert ["--jobs=7" in line for line in (tmp_path / "asked").read_text().splitlines()] == [
        *(False, True, True, True, False)
    ]
