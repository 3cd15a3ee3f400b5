import csv
import io
import time

import pytest

from hoplens_schemas.errors import InputError
from tests.support.telemetry import WRITTEN_S, check, public, read, saved

MIB = 2**20


def gpus(path, **settings):
    return read(path, **settings)["gpu_samples"]


@pytest.mark.parametrize(
    ("name", "utilization", "used_mib", "power"),
    [
        ("h100-load", 1.0, 19818, 631.95),
        ("h200-load", 1.0, 32362, 627.4),
        ("h100-mig-load", None, 11125, 433.78),
        ("t4-na", 0.02, 100, 9.31),
    ],
)
def test_nvidia_smi_samples(name, utilization, used_mib, power):
    [row] = gpus(public(f"nvidia-smi/query-gpu-{name}.csv"))
    check(
        row, utilization=utilization, memory_used_bytes=used_mib * MIB, power_watts=power, tensor_active=None
    )


def test_eight_gpus_without_uuids_stay_eight():
    rows = gpus(public("nvidia-smi/query-gpu-8xh100.csv"))
    assert sorted(row["uuid"] for row in rows) == [f"gpu{n}" for n in range(8)]
    assert rows[0]["time"] == 1710511079.791
    check(
        rows[0], pci_address="0000:0a:00.0", power_watts=70.89, memory_total_bytes=81559 * MIB, pcie_width=16
    )


CLEAN = """timestamp, index, utilization.gpu [%], memory.used [MiB], power.draw [W], \
clocks_throttle_reasons.active
2024/03/15 13:57:59.791, 0, 37 %, 19818 MiB, 631.95 W, 0x0000000000000004
2024/03/15 13:57:59.815, 1, [N/A], 0 MiB, [Not Supported], 0x0000000000000001
"""


def resaved(delimiter, change=str, quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    rows = ([change(cell.strip()) for cell in line.split(",")] for line in CLEAN.splitlines())
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    return text.getvalue()


def german(cell):
    return (
        cell.replace("631.95 W", "631,95").replace("19818 MiB", "19.818").replace("2024/03/15", "15.03.2024")
    )


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("\ufeff" + resaved(","), id="bom"),
        pytest.param(
            "sep=;\nGPU load, March;;;\n;;;\n" + resaved(";", german).replace("\n", "\n;;;\n"), id="german"
        ),
        pytest.param(resaved(",", german, csv.QUOTE_ALL), id="quoted decimal commas"),
        pytest.param(resaved("\t"), id="tabs"),
        pytest.param(resaved("\t").encode("utf-16"), id="unicode text"),
        pytest.param(CLEAN.replace("2024/03/15 13:57:59.791", "3/15/2024 1:57:59.791 PM"), id="american"),
        pytest.param(CLEAN.replace("2024/03/15 13:57:59.791", "45366.5819420255"), id="serial date"),
        pytest.param("".join(f'"{line}"\n' for line in CLEAN.splitlines()), id="one cell a line"),
        pytest.param(CLEAN.replace("\n", ",,\n"), id="empty columns"),
        pytest.param("\x1b[1m" + CLEAN.replace(" M", "\xa0M").replace("[W]", "(W)") + "```\n", id="pasted"),
        pytest.param(CLEAN + CLEAN + "2024/03/15 13:58:00.791, 0, 3", id="repeated and cut"),
    ],
)
def test_a_csv_that_went_through_a_spreadsheet_gives_the_same_rows(tmp_path, content):
    first, second = clean = gpus(saved(tmp_path / "a/gpu.csv", CLEAN))
    check(first, utilization=0.37, throttled=True, throttle_reasons=["power_cap"], power_watts=631.95)
    check(second, utilization=None, throttled=False, throttle_reasons=["idle"], memory_used_bytes=0)
    assert gpus(saved(tmp_path / "b/gpu.csv", content)) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2024/03/15", "03/04/2024", "line 2: .* may be day/month or month/day: set telemetry.date_order"),
        ("2024/03/15 13:57:59.815", "57:59.8", "line 3: expected a date and a time with seconds"),
        (":59.791", "", "line 2: expected a date and a time with seconds"),
        ("631.95 W", '"1,234"', "line 2: power.draw: in '1,234' the mark may be a decimal one or may group"),
        ("631.95", "631,95", "line 2: 7 cells under a header of 6, as decimal commas without quotes"),
        ("631.95 W", "Aug 70", "line 2: power.draw: expected a number"),
        ("19818 MiB", "19 kg", "line 2: memory.used: the unit of '19 kg'"),
        ("2024/03/15", "2024/02/31", "line 2: .* is no possible time"),
    ],
)
def test_an_ambiguous_or_damaged_csv_gets_a_message_that_names_it(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"gpu.csv: {message}"):
        gpus(saved(tmp_path / "gpu.csv", CLEAN.replace(old, new)))


def test_the_site_settles_the_order_of_dates_and_the_zone(tmp_path):
    path = saved(tmp_path / "gpu.csv", CLEAN.replace("2024/03/15", "03/04/2024"))
    assert gpus(path, date_order="day-first", timezone="Europe/Berlin")[0]["time"] == 1712145479.791


def test_times_are_utc_wherever_they_are_read_and_another_zone_gets_a_warning(tmp_path, monkeypatch, caplog):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EST5")
            time.tzset()
            assert gpus(saved(tmp_path / "gpu.csv", CLEAN))[0]["time"] == 1710511079.791
    finally:
        time.tzset()
    assert caplog.text.count("read as UTC; if they are local, set telemetry.timezone") == 1


def test_the_hour_that_summer_time_repeats_keeps_its_order(tmp_path):
    text = "timestamp, utilization.gpu\n2024/10/27 02:59:59.000, 1\n2024/10/27 02:00:00.000, 2\n"
    first, second = gpus(saved(tmp_path / "gpu.csv", text), timezone="Europe/Berlin")
    assert (first["utilization"] < second["utilization"], second["time"] - first["time"]) == (True, 1)


def test_gpus_without_an_index_are_counted_within_each_query(tmp_path):
    lines = (f"2024/03/15 13:57:{time}, 5\n" for time in ("01.000", "01.020", "02.000", "02.020"))
    rows = gpus(saved(tmp_path / "gpu.csv", "timestamp, utilization.gpu [%]\n" + "".join(lines)))
    assert [row["uuid"] for row in rows] == ["gpu0", "gpu1"] * 2
    with pytest.raises(InputError, match="line 3: this row may be another GPU or a later sample"):
        gpus(saved(tmp_path / "bare.csv", "utilization.gpu [%]\n5\n6\n"))


def test_samples_without_a_time_end_at_the_files(tmp_path):
    path = saved(tmp_path / "gpu.csv", "index, utilization.gpu [%]\n0, 5\n1, 5\n0, 5\n1, 5\n")
    assert [row["time"] - WRITTEN_S for row in gpus(path, untimed_interval_s=5)] == [-5, -5, 0, 0]


def test_dmon_ratios(tmp_path):
    rows = gpus(saved(tmp_path / "dmon", public("dcgm/dmon-gract-tenso-drama.txt").read_text()))
    assert [row["time"] - WRITTEN_S for row in rows] == list(range(-14, 1))
    check(rows[2], graphics_active=0.998, tensor_active=0.885, dram_active=0.305, utilization=None)


def test_dmon_rates_of_four_gpus_pass_the_32_bit_blank():
    rows = gpus(public("dcgm/dmon-nvlink-4gpu.txt"))
    assert [row["gpu_index"] for row in rows] == [3, 2, 1, 0] * 6
    check(rows[0], nvlink_tx_bytes_per_s=19694075554.0, nvlink_rx_bytes_per_s=19687914629.0)


def test_dmon_begins_without_values():
    rows = gpus(public("dcgm/dmon-nvlink-pcie-na.txt"))
    assert [row["pcie_tx_bytes_per_s"] for row in rows] == [None, None, 498948, 449138, 548740]


def test_dcgm_244_a_missing_sm_activity_is_not_zero(tmp_path):
    [row] = gpus(saved(tmp_path / "dmon", "#Entity   SMACT\nID\nGPU 0     N/A\n"))
    check(row, uuid="gpu0", sm_active=None)


def test_dmon_with_times_units_a_product_name_and_mig(tmp_path):
    text = "# Entity  DVNAM        GPUTL  POWER  FBUSD\n      Id                      W\n"
    for second in (1, 3):
        text += f"[2027-01-15 08:00:0{second}]     GPU 1  NVIDIA A100  40  250.5  100\n"
        text += f"[2027-01-15 08:00:0{second}]   GPU-I 4  NVIDIA A100  N/A  N/A  7\n"
    rows = gpus(saved(tmp_path / "dmon", text, 500))
    assert [(r["time"] - WRITTEN_S, r["uuid"], r["mig_instance"]) for r in rows[1:3]] == [
        (1, "gpu1", "4"),
        (3, "gpu1", ""),
    ]
    check(rows[2], utilization=0.4, power_watts=250.5, memory_used_bytes=100 * MIB, interval_s=2.0)


def test_xids_in_the_kernel_log():
    events = read(public("nvidia-smi/dmesg-xid-119.log"))["gpu_events"]
    assert [event["time"] - 1740327858 for event in events] == [0, 6, 12, 174, 355]
    check(events[0], xid=119, action="reset_gpu", uuid="GPU-509665ad-b600-ac93-3616-d754b23d636d")
