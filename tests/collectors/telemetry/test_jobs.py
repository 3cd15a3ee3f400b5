import json
import os
import time

import pytest

from hoplens_collectors.jobs.hostlist import expand
from hoplens_collectors.jobs.kubernetes import kubernetes_jobs
from hoplens_collectors.jobs.squeue import slurm_jobs
from hoplens_collectors.jobs.tracker import owner_of
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Server, Telemetry
from tests.support import machines
from tests.support.telemetry import WRITTEN_S, check, public, read, saved, serving, take

UID = "0f3c2a1e-1111-2222-3333-444455556666"


def jobs(path):
    return read(path)["jobs"]


def test_host_lists():
    assert expand("r[1-2]n[09-10],login") == ["r1n09", "r1n10", "r2n09", "r2n10", "login"]
    for text in ("n[1-999999999]", "n[1-", "a b"):
        with pytest.raises(ValueError, match="nodes"):
            expand(text)


def test_sacct_steps_count_once_as_their_job():
    [job] = jobs(public("slurm/sacct-parsable.txt"))
    assert (job["start"], job["end"]) == (1605527951, 1605527999)
    check(job, id="8012944_24093", uid="8084960", node="node077", state="completed", gpus=None)


def test_a_running_job_has_no_end_and_is_known_for_its_elapsed_time():
    [job] = jobs(public("slurm/sacct-running-gpu.txt"))
    check(job, id="6539191_195", node="learnnode0423", state="running", gpus=1, end=None)
    assert job["last_seen"] - job["start"] == 93050


def test_squeue_with_host_ranges_and_pending_jobs(tmp_path):
    names = {
        2: "JOBID",
        4: "NAME",
        9: "STATE",
        10: "USER",
        15: "NODELIST",
        18: "START_TIME",
        28: "TRES_ALLOC",
    }
    text = public("slurm/squeue-gpu.txt").read_text()
    header = "|#".join(names.get(n, f"other{n}") for n in range(text.partition("\n")[0].count("|#") + 1))
    rows = jobs(saved(tmp_path / "squeue", f"{header}\n{text}"))
    assert {(row["id"], row["gpus"]) for row in rows} == {
        ("45704744", 2),
        ("42953390_320", 1),
        ("42956774_3", 8),
    }
    assert len(rows) == 34


def test_squeue_json_gives_no_time_limit_as_an_end():
    [job] = jobs(public("slurm/squeue.json"))
    assert job["start"] == 1684114921
    check(job, id="26515966", node="cs75", user="user1", group="hw-l", end=None)


def test_sacct_json_of_a_newer_slurm(tmp_path):
    job = {
        "job_id": 7,
        "nodes": "g[1-2]",
        "state": {"current": ["FAILED"]},
        "time": {"start": WRITTEN_S, "end": WRITTEN_S + 9},
    }
    job["tres"] = {"allocated": [{"type": "gres", "name": "gpu", "count": 8}]}
    rows = jobs(saved(tmp_path / "sacct.json", json.dumps({"jobs": [job]})))
    assert [(r["node"], r["state"], r["gpus"], r["end"] - r["start"]) for r in rows] == [
        (n, "failed", 4, 9) for n in ("g1", "g2")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "JobID|JobName|Start|End|NodeList|State|\n7|a|b|2027-01-15T07:58:00|Unknown|g1|RUNNING|\n"
        "7.batch|batch|2027-01-15T07:58:00|Unknown|g1|RUNNING|\n8|c|None|Unknown|None assigned|PENDING|\n",
        '"JobID"|"JobName"|"Start"|"NodeList"\n"7"|"a|b"|"2027-01-15T07:58:00"|"g1"\n',
        "JobID;JobName;Start;End;NodeList;State\n7;a|b;15.01.2027 07:58:00;Unknown;g1;RUNNING\n",
        "JobID   JobName               Start NodeList    State\n"
        "------ -------- ------------------- -------- --------\n"
        "7           a|b 2027-01-15T07:58:00       g1  RUNNING\n",
        "JOBID PARTITION NAME USER ST TIME NODES NODELIST(REASON)\n7 gpu a|b me R 2:00 1 g1\n"
        "8 gpu c me PD 0:00 1 (Nodes required for job are DOWN)\n",
    ],
    ids=["parsable", "quoted", "spreadsheet", "sacct's table", "squeue's table"],
)
def test_slurm_layouts_agree(tmp_path, text):
    [job] = jobs(saved(tmp_path / "jobs", text))
    assert job["start"] == WRITTEN_S - 120
    check(job, id="7", name="a|b", node="g1", state="running", end=None, gpus=None)


@pytest.mark.parametrize(
    ("allocated", "per_node", "gpus"),
    [
        ("cpu=2,gres/gpumem=40G,gres/gpu:a100=2,gres/gpu:3g.20gb=4", "", 3),
        ("cpu=2,gres/gpu=3", "", None),
        ("cpu=2", "gres:gpu:h100:2", 2),
        ("cpu=2", "gres/gpu:4", 4),
        ("cpu=2", "gres:gpu", 1),
        ("cpu=2", "N/A", None),
    ],
)
def test_gpus_on_each_of_two_nodes(tmp_path, allocated, per_node, gpus):
    text = f"JOBID|ST|TIME|NODELIST|TRES_ALLOC|TRES_PER_NODE\n7|R|1:00|g[1-2]|{allocated}|{per_node}\n"
    assert [job["gpus"] for job in jobs(saved(tmp_path / "jobs", text))] == [gpus, gpus]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("JobID|State\n7|RUNNING\n", "the jobs have no nodes or times: use sacct -P -o"),
        (
            "JobID|Start|NodeList\n7|2027-01-15T07:58:00|gpu[001-0+\n",
            "line 2: .* sacct -P does not shorten it",
        ),
        ('{"jobs": [\n{]}', "line 2: not valid JSON"),
        ('{"jobs": [5]}', "not a list of jobs"),
    ],
)
def test_an_unusable_job_list_says_what_to_do(tmp_path, text, message):
    with pytest.raises(InputError, match=f"jobs: {message}"):
        jobs(saved(tmp_path / "jobs", text))


def test_a_job_that_leaves_squeue_gets_its_end_from_sacct(tmp_path, monkeypatch):
    line = "{}|{}|{}|1700000000|{}|g[1-2]|cpu=2,gres/gpu:h100=8,gres/gpu=8|me|gpu|a|b"
    for name in ("squeue", "sacct"):
        machines.write(tmp_path, {name: '#!/bin/sh\necho "$@" > "$0.args"; cat "$0.out"'})
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    running = ["N/A|N/A|" + line.format(id, uid, "RUNNING", 1900000000) for id, uid in (("7_1", 8), (9, 9))]
    machines.write(
        tmp_path, {"squeue.out": "\n".join(running), "proc/5/cgroup": "0::/slurmstepd.scope/job_8/step_0"}
    )
    tracker = slurm_jobs("g1", Telemetry(timeout_s=60), str(tmp_path))
    check(take(tracker, "id")["7_1"], start=1700000000 * 10**9, end=None, gpus=4, name="a|b", user="me")
    assert (owner_of(str(tmp_path), [tracker], 5), owner_of(str(tmp_path), [tracker], 6)) == ("7_1", None)
    assert tracker() == []

    machines.write(
        tmp_path, {"squeue.out": "", "sacct.out": line.format("7_1", 8, "CANCELLED by 0", 1700000050)}
    )
    before = time.time_ns()
    ended = take(tracker, "id")
    check(ended["7_1"], state="cancelled", end=1700000050 * 10**9)
    assert (ended["9"]["state"], ended["9"]["end"] >= before) == ("ended", True)


def pod(name, phase="Running", owner="ReplicaSet", gpus="2", **status):
    return {
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "serve",
            "uid": UID,
            "ownerReferences": [{"kind": owner, "name": "llm"}],
        },
        "spec": {"nodeName": "g1", "containers": [{"resources": {"limits": {"nvidia.com/gpu": gpus}}}, {}]},
        "status": {"phase": phase, "startTime": "2027-01-15T07:58:00Z"} | status,
    }


def test_saved_pods(tmp_path):
    stopped = [{"state": {"terminated": {"finishedAt": "2027-01-15T07:59:00Z"}}}]
    items = [
        pod("a"),
        pod("b", "Failed", containerStatuses=stopped),
        pod("c", "Pending"),
        pod("d", owner="DaemonSet", gpus="0"),
    ]
    failed, running = jobs(saved(tmp_path / "pods.json", json.dumps({"items": items}, indent=1)))
    check(running, id="serve/a", node="g1", gpus=2, name="llm", end=None, scheduler="kubernetes")
    assert (running["start"], running["last_seen"], failed["end"]) == (
        WRITTEN_S - 120,
        WRITTEN_S,
        WRITTEN_S - 60,
    )


def test_with_saved_pods_a_pods_address_gives_its_node_and_replica(tmp_path, caplog):
    caplog.set_level("INFO")
    engine = pod("a", podIP="10.1.0.7", podIPs=[{"ip": "10.1.0.7"}])
    saved(tmp_path / "pods.json", json.dumps({"items": [engine]}))
    saved(tmp_path / "a.prom", 'vllm:num_requests_waiting{instance="10.1.0.7:8000"} 3\n')
    [row] = read(tmp_path)["engine_samples"]
    check(row, node="g1", replica="serve/a")
    assert "stored as node" not in caplog.text


def test_pods_from_the_api_server_and_a_failure_ends_none(tmp_path):
    answers, asked = [{"items": [pod("a")]}, {"kind": "Status"}, {"items": []}], []

    def answer(request):
        asked.append((request.path, request.headers["Authorization"]))
        return json.dumps(answers.pop(0))

    cgroup = f"0::/kubepods.slice/kubepods-burstable-pod{UID.replace('-', '_')}.slice/cri-containerd-1.scope"
    machines.write(tmp_path, {"token": "secret", "proc/5/cgroup": cgroup})
    with serving(answer) as url:
        tracker = kubernetes_jobs("g1", Server(url=url, token_file=tmp_path / "token"), 60)
        check(take(tracker, "id")["serve/a"], state="running", end=None)
        assert owner_of(str(tmp_path), [tracker], 5) == "serve/a"
        with pytest.raises(OSError, match="not a list of pods"):
            tracker()
        check(take(tracker, "id")["serve/a"], state="ended")
    assert asked[0] == ("/api/v1/pods?fieldSelector=spec.nodeName%3Dg1&resourceVersion=0", "Bearer secret")
