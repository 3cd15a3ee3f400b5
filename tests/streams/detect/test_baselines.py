import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError

from hoplens_schemas.clock import END
from hoplens_schemas.records.gpu import GPU_EVENTS
from hoplens_schemas.records.host import HOST_SAMPLES, PCIE_LINKS
from hoplens_schemas.records.ports import SWITCH_SAMPLES
from hoplens_schemas.site import Site
from hoplens_streams.columns import with_columns
from hoplens_streams.detect.stage import DetectStage
from hoplens_streams.detect.windows.stages import NodeWindows
from hoplens_streams.pipeline import STAGES, Pipeline
from tests.support.detect import (
    at,
    batch,
    detect,
    during,
    incidents,
    requests,
    restarted,
    rows_of,
    samples,
)

LASTING = during(100, 10**6, {"switch_ms": 80})


def site(**tables):
    return Site.model_validate(tables)


def promising(**objectives):
    return site(services={"chat": {"endpoints": "10.0.0.1", "objectives": objectives}})


def baseline(batches, signal):
    rows = (row for row in rows_of("baselines", batches) if row["workload"] not in ("U2", "A1"))
    return [row for row in rows if (row["signal"], row["node"]) == (signal, "a")][-1]


def test_a_dozen_requests_make_a_baseline():
    assert rows_of("baselines", detect(requests(11))) == []
    row = baseline(detect(requests(12)), "first_content")
    assert (row["subject"], row["workload"], row["hop"], row["samples"]) == ("chat", "stream", "cluster", 12)
    assert 270 < row["median"] < 330 < row["tail"] + 20
    assert 5 < row["jitter"] < 40
    assert [row["hop"] for row in incidents(requests(30, during(12, 30, {"switch_ms": 80})))] == ["switch"]


def test_scatter_of_round_trips_is_not_stored_as_if_it_were_a_round_trip():
    results = detect(requests(60, lambda t, _: {"client_network_ms": 40 + t % 2}))
    assert 0 < baseline(results, "client_rtt_scatter")["median"] <= 1
    assert "client_rtt" not in {row["signal"] for row in rows_of("baselines", results)}


def test_each_workload_is_held_to_its_own_baseline():
    def mix(chat_ms):
        def change(t, node):
            if 100 < t < 200 or t % 20 < 12:
                return {"workload": "A3", "cluster_ms": 900}
            return {"workload": "U2", "cluster_ms": 100}

        return requests(400, change), requests(
            460, lambda *_: {"workload": "U2", "cluster_ms": chat_ms}, since_s=400
        )

    rows = [r for r in rows_of("baselines", detect(*mix(100))) if r["signal"] == "first_content"]
    assert {row["workload"]: row["median"] for row in rows}.items() >= {("A3", 900), ("U2", 100)}
    assert {row["workload"] for row in rows} == {"A3", "U2", "stream"}
    assert incidents(*mix(100)) == []
    # That is quick for the batch, which most requests have been.
    assert [row["hop"] for row in incidents(*mix(500))] == ["cluster"]


def test_a_checkpoint_of_the_first_format_goes_on_with_its_incident_and_baselines():
    known = gzip.decompress((Path(__file__).parent / "knowledge-format-1.json.gz").read_bytes())
    pipeline = Pipeline(Site())
    state = {"known": pa.table({"format": [1], "judged_ns": [at(60)], "json": [known]})}
    pipeline.stages[STAGES.index(DetectStage)].restore(state)
    hosts = samples(
        HOST_SAMPLES, 160, lambda t, node: {"cpu_busy": 0.3} if t == 60 else {} if t > 60 else None
    )
    results = restarted(pipeline, Site()).step(
        [requests(160, during(0, 90, {"switch_ms": 80}), since_s=59), hosts], END
    )
    assert [(row["id"], row["resolution"]) for row in rows_of("incidents", results) if row["end"]] == [
        (2498915543261573343, "recovered")
    ]
    assert baseline(results, "cpu_busy")["median"] == 0.25


def test_an_open_incident_is_not_learned():
    results = detect(requests(1500, LASTING))
    assert baseline(results, "switch_time")["tail"] == pytest.approx(0.1)
    assert [row["resolution"] for row in rows_of("incidents", results) if row["end"]] == ["input_ended"]


def test_a_change_is_accepted_by_its_id_after_a_restart_and_then_learned():
    pipeline = Pipeline(Site())
    (opened,) = rows_of("incidents", pipeline.step([requests(400, LASTING)], at(150)))
    pipeline = restarted(pipeline, site(detect={"accept": [opened["id"]]}))
    results = pipeline.step([], at(160)) + pipeline.step([], END)
    assert [(r["id"], r["resolution"]) for r in rows_of("incidents", results)] == [(opened["id"], "accepted")]
    assert baseline(results, "switch_time")["median"] == 80


def test_a_lasting_change_can_be_accepted_unasked_but_a_plain_fault_cannot():
    patient = site(detect={"accept_after_minutes": 2})
    assert [row["resolution"] for row in incidents(requests(500, LASTING), site=patient)] == ["accepted"]
    xids = [{"time": t, "node": "a", "action": "reset_gpu", "onset_known": True} for t in range(0, 500, 20)]
    assert [row["resolution"] for row in incidents(batch(GPU_EVENTS, xids), site=patient)] == ["input_ended"]
    with pytest.raises(ValidationError, match="expected the id of an incident"):
        site(detect={"accept": ["yesterday's"]})


def test_a_level_that_came_at_this_hour_yesterday_is_usual_today():
    def pressure(yesterday):
        # It climbs too slowly for an incident on the first day, and jumps on the second.
        rows = [(t, yesterday * min(t / 9000, 1)) for t in range(0, 4 * 3600 + 60, 15)]
        rows += [(t, 0) for t in range(23 * 3600, 25 * 3600, 15)]
        rows += [(t, 0.25) for t in range(27 * 3600, 27 * 3600 + 300, 15)]
        return batch(HOST_SAMPLES, [{"time": t, "node": "a", "cpu_pressure": value} for t, value in rows])

    assert incidents(pressure(0.25)) == []
    assert [row["cause"] for row in incidents(pressure(0))] == ["cpu_starvation"]


def test_burn_rates_and_an_incident_when_no_hop_explains_them():
    results = detect(requests(600), site=promising(ttft_ms=100, error_ratio=0.01))
    rates = {row["objective"]: row for row in rows_of("burn_rates", results) if row["time"] == at(300)}
    assert [rates["ttft_ms"][name] for name in ("requests", "missed", "burn_5m", "burn_1h")] == [
        60,
        60,
        20,
        20,
    ]
    assert rates["error_ratio"]["burn_1h"] == 0
    assert {(r["scope"], r["hop"], r["cause"], r["service"]) for r in rows_of("incidents", results)} == {
        ("objective", None, "budget_burn", "chat")
    }


@pytest.mark.parametrize(
    ("told", "requests_and_missed"),
    [
        ({"outcome": "cut_off"}, [60, 30]),
        ({"outcome": "rejected"}, [60, 30]),
        ({"outcome": "client_left"}, [60, 0]),
        ({"outcome": "unknown"}, [30, 0]),
    ],
)
def test_error_budget_counts_failures_as_the_dashboards_do(told, requests_and_missed):
    rows = requests(400, lambda t, node: told if int(t) % 2 else {})
    rates = rows_of("burn_rates", detect(rows, site=promising(error_ratio=0.01)))
    (rate,) = (row for row in rates if row["time"] == at(300))
    assert [rate["requests"], rate["missed"]] == requests_and_missed


def test_a_model_and_a_tenant_have_their_own_objectives_and_the_budget_that_remains():
    def change(t, node):
        return {
            "model": "atlas",
            "tenant": node,
            "outcome": "rejected" if (node, t % 20) == ("a", 0) else "ok",
        }

    own = {"objectives": {"error_ratio": 0.1}}
    promised = site(models={"atlas": own}, tenants={"a": own, "b": own})
    rates = rows_of("burn_rates", detect(requests(400, change, nodes="ab"), site=promised))
    left = {(row["model"], row["tenant"]): row["budget_left"] for row in rates if row["time"] == at(360)}
    assert left == pytest.approx({("atlas", ""): 0.75, ("", "a"): 0.5, ("", "b"): 1}, abs=0.01)


def test_a_fault_that_burns_the_budget_is_still_one_incident():
    found = incidents(requests(900, during(100, 500, {"switch_ms": 900})), site=promising(ttft_ms=800))
    assert [row["cause"] for row in found] == ["switch_delay"]


def test_a_fault_explains_the_burn_of_every_service_on_its_nodes():
    def change(t, node):
        return {
            "service": "chat" if node == "a" else "other",
            "switch_ms": 900 * (t > 100) * (1 + (node == "b")),
        }

    found = incidents(requests(400, change, nodes="ab"), site=promising(ttft_ms=800))
    assert [(row["cause"], row["service"]) for row in found] == [("switch_delay", "other")]


def test_a_trend_gives_a_warning_before_the_objective_breaks():
    rising = requests(900, lambda t, node: {"cluster_ms": 300 + t / 6}, every_s=2)
    results = detect(rising, site=promising(ttft_ms=600))
    assert {row["cause"] for row in rows_of("incidents", results)} == {"objective_at_risk"}
    (rate,) = [row for row in rows_of("burn_rates", results) if row["time"] == at(840)]
    assert (rate["missed"], rate["breaks_in_s"]) == (0, pytest.approx(960, abs=30))
    assert incidents(rising, site=promising(ttft_ms=6000)) == []
    assert incidents(requests(900, every_s=2), site=promising(ttft_ms=600)) == []


def test_what_collectors_send_straight_to_the_windows_is_stored_once():
    earlier = {record for stage in STAGES[: STAGES.index(NodeWindows)] for record in stage.inputs}
    records = [record for record in NodeWindows.inputs if record.topic and record not in earlier]
    assert GPU_EVENTS in records
    for record in records:
        stored = Pipeline(Site()).step([batch(record, [{"time": 1}])], END)
        assert len(rows_of(record.name, stored)) == 1, record.name


def test_alarms_and_a_node_s_services_and_devices_beyond_their_limits_are_counted(monkeypatch):
    monkeypatch.setattr("hoplens_streams.detect.incidents.scene.MAX_ALARMS", 5)
    pipeline, many = Pipeline(Site()), [str(n) for n in range(300)]
    links = [{"time": 1, "node": "a", "kind": "gpu", "address": n, "numa_node": 0} for n in many]
    xids = [{"time": 6, "action": "reset_gpu", "onset_known": True, "node": name} for name in many[:8]]
    served = requests(1, lambda t, name: {"node": "a", "service": name}, nodes=many)
    pipeline.step([served, batch(PCIE_LINKS, links), batch(GPU_EVENTS, xids)], at(10))
    assert pipeline.counters == {"services_dropped": 44, "devices_dropped": 44, "alarms_dropped": 3}


def test_late_rows_and_series_beyond_the_limit_are_counted():
    pipeline = Pipeline(site(detect={"max_series": 100}))
    pipeline.step([], at(100))
    drops = [{"time": 1, "node": f"n{n}", "interval_s": 5, "drops": 0} for n in range(130)]
    pipeline.step([batch(SWITCH_SAMPLES, drops)], at(200))
    assert pipeline.counters == {"judged_late": 130, "readings_dropped": 30}
    assert len(pipeline.stages[STAGES.index(DetectStage)].save()["baselines"]) == 100


def test_a_checkpoint_whose_baseline_makes_no_sense_is_refused():
    pipeline = Pipeline(Site())
    pipeline.step([requests(30)], at(40))
    state = pipeline.stages[STAGES.index(DetectStage)].save()
    damaged = with_columns(state["baselines"], learned=np.full(len(state["baselines"]), -1))
    with pytest.raises(ValueError, match="never learned"):
        DetectStage(Site()).restore(state | {"baselines": damaged})
