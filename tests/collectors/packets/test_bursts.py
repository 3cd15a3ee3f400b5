import random

import pytest

from hoplens_schemas.site import Site
from tests.support.packets import SERVER, Connection, chat, collect, pick, udp_frame
from tests.support.rows import at

SINK = "10.0.2.5"
GIGABIT = Site(link_rate="1Gbit")


def train(source, count, start_us=0, gap_us=1, sink=SINK):
    """Frames of 1,250 bytes, each of which takes 10 µs at 1 Gbit/s."""
    return [(at((start_us + n * gap_us) / 1000), udp_frame(source, sink, bytes(1208))) for n in range(count)]


def test_burst_has_its_whole_row():
    (row,) = collect(*(train(f"10.0.1.{n}", 25, n, 4) for n in range(4)), site=GIGABIT)["microbursts"]
    names = (
        "start",
        "port",
        "packets",
        "bytes",
        "peak_queue_bytes",
        "duration_us",
        "peak_rate_bps",
        "senders",
        "incast",
    )
    assert pick(row, *names) == (at(0), SINK, 100, 125_000, 125_000 - 99 * 125, 1000, 1e10, 4, True)
    assert row["top_flows"][0] == f"10.0.1.0:40000 > {SINK}:9999 31250"


@pytest.mark.parametrize(
    "frames",
    [
        train("10.0.1.1", 1000, gap_us=10),
        train("10.0.1.1", 25),
        [(at(0), udp_frame("10.0.1.1", SINK, bytes(64_000)))],
    ],
    ids=["line rate", "under the threshold", "one offloaded frame"],
)
def test_what_is_no_burst(frames):
    assert collect(frames, site=GIGABIT)["microbursts"] == []


def test_one_large_sender_among_small_ones_is_no_incast():
    (row,) = collect(train("10.0.1.1", 100), train("10.0.1.2", 3, 5), train("10.0.1.3", 3, 9), site=GIGABIT)[
        "microbursts"
    ]
    assert pick(row, "senders", "incast") == (3, False)


def test_port_without_a_rate_gets_peak_rates_and_no_bursts():
    rows = collect(train("10.0.1.1", 100))
    assert rows["microbursts"] == []
    assert [pick(row, "port", "rate_bps", "peak_bps", "mean_bps") for row in rows["port_rates"]] == [
        (SINK, None, 1e10, 1e6)
    ]


def test_named_port_gathers_its_addresses_and_has_its_own_threshold():
    frames = train("10.0.1.1", 20, sink="10.0.2.1") + train("10.0.1.1", 20, sink="10.0.2.2")
    assert collect(frames, site=GIGABIT)["microbursts"] == []
    for threshold, expected in ((None, [("rack", 40)]), (60_000, [])):
        site = Site(
            ports={"rack": {"addresses": "10.0.2.0/24", "rate": "1Gbit", "burst_threshold_bytes": threshold}}
        )
        assert [pick(row, "port", "packets") for row in collect(frames, site=site)["microbursts"]] == expected


def test_burst_is_tied_to_the_request_it_held_up_and_to_its_retransmission():
    touched, apart = chat(Connection().open()), chat(Connection(ports=(40001, 8000)).open(1000), 1100)
    seq = 5001 + len(touched.frames[5][1]) - 54
    first = next(frame for frame in touched.frames if frame[0] == at(299.9))[1][54:]
    touched.packet(500, SERVER, first, seq=seq)
    rows = collect(touched, apart, train("10.0.3.1", 100, 299_850, sink="10.0.1.9"), site=GIGABIT)
    (burst,) = rows["microbursts"]
    assert pick(burst, "requests", "retransmits") == (1, 1)
    assert [row["microburst"] for row in rows["exchanges"]] == [burst["start"], None]


@pytest.mark.parametrize("seed", range(10))
def test_peak_queues_agree_with_a_model_of_departure_times(seed):
    rng, time, times = random.Random(seed), 0, []
    for _ in range(1500):
        time += rng.choice([1, 1, 2, 3]) if rng.random() < 0.98 else rng.randrange(3000)
        times.append(time)
    free_at, peaks = 0, []
    for time in times:
        if time >= free_at:
            peaks.append(0)
        free_at = max(free_at, time) + 10
        peaks[-1] = max(peaks[-1], (free_at - time) * 125)
    rows = collect([train("10.0.1.1", 1, time)[0] for time in times], site=GIGABIT)["microbursts"]
    assert rows
    assert [row["peak_queue_bytes"] for row in rows] == [peak for peak in peaks if peak > 32_000]


def test_offloaded_frames_are_a_burst_only_with_another_senders():
    def offloaded(*senders):
        return [(at(n / 1000), udp_frame(sender, SINK, bytes(60_000))) for n, sender in enumerate(senders)]

    assert collect(offloaded(*["10.0.1.1"] * 5), site=GIGABIT)["microbursts"] == []
    assert len(collect(offloaded("10.0.1.1", "10.0.1.2"), site=GIGABIT)["microbursts"]) == 1
