"""Captures as people really make them give the clean result, or say why they cannot."""

import gzip
import random
from functools import cache
from unittest import mock

import pytest

import hoplens as package
from hoplens_collectors.packets.files import capture, read_capture
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import Tap
from tests.support.captures import frames_of, is_to_server, moved, results, saved, site_of
from tests.support.cli import hoplens
from tests.support.corpus import folder_of, recording
from tests.support.packets import Connection, chat, in_order, pcap, total

SCENARIO = "slow-switch"
HOPS = ("client_network_ms", "upload_ms", "switch_ms", "cluster_ms", "wait_ms")


@cache
def clean(*taps, scenario=SCENARIO):
    paths = recording(folder_of(scenario))[1]
    return results(site_of(scenario), **{tap: str(paths[tap]) for tap in taps})


def verdicts(rows):
    return [(row["scope"], row["hop"], row["cause"]) for row in rows["incidents"]]


def assert_same_requests(rows, expected, within_ms, hops=HOPS):
    assert len(rows["requests"]) == len(expected["requests"]) >= 30
    for hop in hops:
        values = [[row[hop] for row in each["requests"]] for each in (rows, expected)]
        assert values[0] == pytest.approx(values[1], abs=within_ms), hop
    assert total(rows["connections"], "retransmits") == total(expected["connections"], "retransmits")
    assert verdicts(rows) == verdicts(expected)


def directions(tap):
    frames = frames_of(SCENARIO, tap)
    return [f for f in frames if is_to_server(f[1])], [f for f in frames if not is_to_server(f[1])]


def test_two_directions_in_one_folder_give_the_clean_rows(tmp_path, caplog):
    for name, frames in zip(("rx.pcap", "tx.pcap"), directions("edge"), strict=True):
        saved(tmp_path / name, frames)
    assert results(site_of(SCENARIO), edge=str(tmp_path)) == clean("edge")
    assert not caplog.text


@pytest.mark.parametrize("skew_ms", [-2000, -3, 3, 50, 3_600_000])
def test_skew_between_two_directions_is_corrected(tmp_path, caplog, skew_ms):
    requests, answers = directions("cluster")
    answers = moved(answers, skew_ms * MILLISECOND)
    for name, frames in {"rx": requests, "tx": answers}.items():
        for part in range(2):
            saved(tmp_path / f"{name}{part}", frames[len(frames) * part // 2 : len(frames) * (part + 1) // 2])
    assert_same_requests(results(site_of(SCENARIO), cluster=str(tmp_path)), clean("cluster"), 0.5)
    assert f"its clock is {skew_ms:+.1f} ms from the other direction's" in caplog.text


def test_same_capture_twice_counts_once_even_compressed_coarser_or_in_part(tmp_path, caplog):
    frames = frames_of(SCENARIO, "edge")
    saved(tmp_path / "a.pcap", frames)
    saved(tmp_path / "b.pcap", frames[500:1200], nanoseconds=False)
    (tmp_path / "c.pcap.gz").write_bytes(gzip.compress((tmp_path / "a.pcap").read_bytes(), 1))
    assert results(site_of(SCENARIO), edge=str(tmp_path)) == clean("edge")
    assert "c.pcap.gz: another file holds some or all of its packets too" in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_any_files_that_cover_a_capture_give_each_frame_once_in_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(capture._open, "__defaults__", (None, 4096))
    rng, frames = random.Random(seed), frames_of(SCENARIO, "edge")[:600]
    files = [[] for _ in range(6)]
    for number, frame in enumerate(frames):
        for file in rng.sample(files[number // 200 :][:4], rng.choice((1, 1, 2))):
            file.append(frame)
    paths = tuple(saved(tmp_path / str(rng.random()), file) for file in files)
    read = [int(time) for block in read_capture(paths) for time in block.index["time"]]
    assert read == sorted(time for time, _ in frames)


def test_rotated_files_are_one_capture_from_the_shell_and_from_a_pattern(tmp_path):
    frames = frames_of(SCENARIO, "edge")
    names = ["cap.pcap", *(f"cap.pcap{number}" for number in range(1, 12))]
    for number, name in enumerate(names):
        saved(tmp_path / name, frames[len(frames) * number // 12 : len(frames) * (number + 1) // 12])
    assert results(site_of(SCENARIO), edge=str(tmp_path / "cap.pcap*")) == clean("edge")
    done = hoplens("analyze", *sorted(names), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"Tap edge: {len(frames):,} frames" in done.stdout
    assert "Requests: 32 stream" in done.stdout


def test_one_capture_as_two_taps_and_two_taps_as_one_capture_are_refused(tmp_path):
    edge, copy = (saved(tmp_path / name, frames_of(SCENARIO, "edge")) for name in ("edge.pcap", "copy.pcap"))
    for other in (edge, copy):
        with pytest.raises(
            package.InputError, match="the same capture is given for the taps edge and cluster"
        ):
            package.analyze(taps={"edge": edge, "cluster": other})
    with pytest.raises(package.InputError, match="so they are from two taps"):
        package.analyze(folder_of(SCENARIO))


@pytest.mark.parametrize("direction", [0, 1])
def test_mirror_of_one_direction_is_named_and_blames_no_server(tmp_path, direction):
    result = package.analyze(saved(tmp_path / "mirror.pcap", directions("edge")[direction]))
    assert "tap edge sees one direction only" in result.warnings[0]
    assert not result.requests["failed"].any()
    assert set(result.frames["incidents"]["scope"]) == {"monitoring"}


def test_one_direction_at_the_inner_tap_leaves_the_outer_taps_answers(tmp_path):
    edge = saved(tmp_path / "edge", frames_of("stream-tls", "edge"))
    cluster = saved(
        tmp_path / "cluster", [f for f in frames_of("stream-tls", "cluster") if is_to_server(f[1])]
    )
    rows, expected = (
        results(site_of("stream-tls"), edge=edge, cluster=cluster),
        clean("edge", scenario="stream-tls"),
    )
    assert [(row["outcome"], row["wait_ms"]) for row in rows["requests"]] == [
        (row["outcome"], pytest.approx(row["wait_ms"], abs=1)) for row in expected["requests"]
    ]
    assert {row["scope"] for row in rows["incidents"]} == {"monitoring"}


@pytest.mark.parametrize("step_s", [23, -23])
@pytest.mark.parametrize("stepped", [("edge",), ("cluster",), ("edge", "cluster")], ids="+".join)
def test_clock_that_steps_midway_gives_the_same_requests_and_verdict(tmp_path, caplog, stepped, step_s):
    middle_ns, paths = frames_of(SCENARIO, "edge")[1203][0], {}
    for tap in ("edge", "cluster"):
        frames = frames_of(SCENARIO, tap)
        first = sum(time < middle_ns for time, _ in frames)
        paths[tap] = saved(tmp_path / tap, moved(frames, step_s * SECOND * (tap in stepped), first))
    assert_same_requests(results(site_of(SCENARIO), **paths), clean("edge", "cluster"), 1)
    assert caplog.text.count("its clock stepped by") == len(stepped)


def chats(pause_s=0):
    """No TCP timestamps, and no connection spans the pause."""
    starts = [1000 * number + 1000 * pause_s * (number >= 20) for number in range(40)]
    return in_order(
        *(
            chat(Connection(ports=(40000 + n, 8000), isn=(n * 9973, n * 7919)).open(ms - 30), ms).close(
                ms + 500
            )
            for n, ms in enumerate(starts)
        )
    )


@pytest.mark.parametrize(("tap", "step_s"), [("edge", 23), ("cluster", 23), ("cluster", -23)])
def test_step_that_no_sender_can_tell_is_found_by_the_other_tap(tmp_path, tap, step_s):
    frames = {"edge": chats(), "cluster": moved(chats(), MILLISECOND)}
    expected = results(Site(), **{name: saved(tmp_path / name, own) for name, own in frames.items()})
    frames[tap] = moved(frames[tap], step_s * SECOND, len(frames[tap]) // 2)
    assert results(Site(), **{name: saved(tmp_path / name, own) for name, own in frames.items()}) == expected


def test_silence_and_a_stalled_switch_are_no_step(tmp_path, caplog):
    frames = chats(pause_s=23)
    rows = results(
        Site(), edge=saved(tmp_path / "edge", frames), cluster=saved(tmp_path / "in", moved(frames, 10**6))
    )
    assert rows["requests"][-1]["start"] - rows["requests"][0]["start"] == 62 * SECOND
    real = frames_of(SCENARIO, "cluster")
    until = real[1203][0] + 3 * SECOND
    stalled = real[:1203] + [(max(time, until + n), frame) for n, (time, frame) in enumerate(real[1203:])]
    results(
        site_of(SCENARIO),
        edge=saved(tmp_path / "edge", frames_of(SCENARIO, "edge")),
        cluster=saved(tmp_path / "in", stalled),
    )
    assert "stepped" not in caplog.text


def test_one_wild_time_at_the_end_of_a_block_is_no_step(tmp_path):
    frames = chats()
    frames[99] = (frames[99][0] + 3600 * SECOND, frames[99][1])
    whole = results(Site(), edge=saved(tmp_path / "whole", frames))
    size = len(pcap(frames[:100]))
    with mock.patch.object(capture._open, "__defaults__", (None, size)):
        assert results(Site(), edge=str(tmp_path / "whole")) == whole
    assert (len(whole["requests"]), total(whole["captures"], "bad_times")) == (40, 1)


def test_clock_an_hour_off_is_found_across_a_proxy(caplog):
    _, paths, site = recording(folder_of("proxy"))
    ahead = site.model_copy(update={"taps": {"cluster": Tap(clock_offset_s=-3600)}})
    rows = results(ahead, **{tap: str(path) for tap, path in paths.items()})
    assert rows["requests"] == clean("edge", "cluster", scenario="proxy")["requests"]
    assert "tap cluster: its clock is about +3600 s" in caplog.text
