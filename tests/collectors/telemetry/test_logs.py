"""Logs as people make them: with zones, local times, error lines and lost GPUs."""

import random
from datetime import UTC, datetime

import pytest

from hoplens_collectors.telemetry import loading, read_telemetry
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from tests.support.telemetry import WRITTEN_S, check, read, rows_of, saved

UTILIZATION = 'DCGM_FI_DEV_GPU_UTIL{gpu="0"} 50\n'
SMI = "timestamp, index, uuid, utilization.gpu [%]\n"
LOST = "Unable to determine the device handle for GPU1: 0000:BA:00.0: Unknown Error\n"


def smi_row(second, gpu=0):
    return f"{datetime.fromtimestamp(WRITTEN_S + second, UTC):%Y/%m/%d %T}.100, {gpu}, GPU-{gpu}, 5 %\n"


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("Fri Jan 15 09:00:00 CET 2027", {}),
        ("Fri Jan 15 12:00:00 AM PST 2027", {}),
        ("Fri 15 Jan 2027 03:00:00 AM EST", {}),
        ("Fri 15 Jan 08:00:00 GMT 2027", {}),
        ("Fr 15. Jan 09:00:00 CET 2027", {}),
        ("Fri Jan 15 11:00:00 +03 2027", {}),
        ("Fri Jan 15 16:00:00 CST 2027", {"timezone": "Asia/Shanghai"}),
        ("Fri Jan 15 16:00:00 PST 2027", {"timezone": "Asia/Manila"}),
        ("2027-01-15 13:30:00", {"timezone": "+05:30"}),
    ],
)
def test_a_date_line_gives_its_time_in_any_kind_of_log(tmp_path, line, settings):
    for text in (UTILIZATION, "index, utilization.gpu\n0, 50\n", "#Entity GPUTL\nGPU 0 50\n"):
        [row] = read(saved(tmp_path / "log", f"{line}\n{text}", 999), **settings)["gpu_samples"]
        assert row["time"] == WRITTEN_S


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Fri Jan 15 16:00:00 CST 2027", "the zone CST is ambiguous or unknown: set telemetry.timezone"),
        ("Sa 15. Mai 09:00:00 CEST 2027", "the month in .* is not English"),
        ("lun. 15 févr. 2027 09:00:00 CET", "expected a date and a time"),
    ],
)
def test_a_date_line_that_cannot_be_read_is_never_ignored(tmp_path, line, message):
    with pytest.raises(InputError, match=f"line 1: ({message})"):
        read(saved(tmp_path / "log", f"{line}\n{UTILIZATION}"))


def test_a_title_with_a_time_is_no_date_line(tmp_path):
    path = saved(tmp_path / "log", f"# Collected on 2020-01-01 10:00:00\n{UTILIZATION}")
    assert read(path)["gpu_samples"][0]["time"] == WRITTEN_S


def test_date_may_come_after_curl(tmp_path):
    rows = read(saved(tmp_path / "log", "".join(f"{UTILIZATION}{WRITTEN_S + n}\n" for n in (0, 5)), 999))
    assert [row["time"] - WRITTEN_S for row in rows["gpu_samples"]] == [0, 5]


@pytest.mark.parametrize(
    ("view", "head", "rows", "complaint"),
    [
        ("gpu_samples", SMI, (smi_row(0), smi_row(1)), "Failed to initialize NVML: Unknown Error"),
        (
            "gpu_samples",
            SMI,
            (smi_row(0), smi_row(1)),
            "2027/01/15 08:0Unable to open, error 3\n0:00.5, 0, x",
        ),
        ("gpu_samples", SMI, (smi_row(0), smi_row(1)), "2027/01/15 08:00:00.600, 0, GP" + SMI.strip()),
        ("gpu_samples", "#Entity GPUTL\n", ("GPU 0 1\n", "GPU 0 2\n"), "Error: GPU 0 is not responding"),
        ("gpu_samples", "# gpu sm mem\n# Idx % %\n", ("0 1 1\n", "0 2 2\n"), "Failed to query 1 device"),
        ("gpu_samples", "", (UTILIZATION, UTILIZATION), "curl: (7) Failed to connect to localhost port 9400"),
        (
            "gpu_samples",
            "",
            (UTILIZATION, UTILIZATION),
            "DCGM_FI_DEV_GPU_UTIL{gpcurl: (28) Operation timed out",
        ),
        (
            "storage_samples",
            "Device r/s %util\n",
            ("sda 1 1\n", "sdb 2 2\n"),
            "Cannot open /proc/diskstats: 13",
        ),
        (
            "jobs",
            "JobID|Start|NodeList\n",
            (f"1|{WRITTEN_S}|a\n", f"2|{WRITTEN_S}|a\n"),
            "sacct: error: slurmdbd: Connection refused",
        ),
        (
            "jobs",
            "JobID      Start NodeList\n----- ---------- --------\n",
            (f"1     {WRITTEN_S}        a\n", f"2     {WRITTEN_S}        a\n"),
            "sacct: error: slurmdbd: Connection refused",
        ),
    ],
)
def test_an_error_line_loses_no_other_row(tmp_path, caplog, view, head, rows, complaint):
    clean = read(f"n={saved(tmp_path / 'a', head + ''.join(rows))}")[view]
    assert (len(clean), "left out" in caplog.text) == (2, False)
    assert read(f"n={saved(tmp_path / 'b', head + f'{complaint}{chr(10)}'.join(rows))}")[view] == clean
    assert f"b: line {head.count(chr(10)) + 2} is no sample and was left out" in caplog.text


def test_a_lost_gpu_is_one_event_until_it_answers_again(tmp_path):
    second_gpu = [
        smi_row(0, 1),
        LOST,
        LOST,
        smi_row(3, 1),
        LOST,
        LOST.replace("Unknown Error", "No permission"),
    ]
    text = SMI + "".join(smi_row(second) + line for second, line in enumerate(second_gpu))
    events = read(saved(tmp_path / "gpu.csv", text))["gpu_events"]
    assert [(round(e["time"] - WRITTEN_S), e["uuid"], e["xid"], e["onset_known"]) for e in events] == [
        (1, "GPU-1", 79, True),
        (4, "GPU-1", 79, True),
    ]


def test_a_gpu_that_is_lost_in_its_cells_is_an_event(tmp_path):
    text = SMI + smi_row(0) + "".join(smi_row(n).replace("5 %", "[GPU is lost]") for n in (1, 2))
    [event] = read(saved(tmp_path / "gpu.csv", text))["gpu_events"]
    check(event, action="restart_machine", onset_known=True, time=WRITTEN_S + 1.1)


def test_the_journal_tells_one_loss_in_two_lines_without_a_year(tmp_path):
    lines = (
        "Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.",
        "GPU 0000:01:00.0: GPU has fallen off the bus.",
    )
    lines += (
        "GPU 0000:02:00.0: GPU has fallen off the bus.",
        "Xid (PCI:0000:02:00): 154, from 0x0 to 0x1 (Reset)",
    )
    events = read(saved(tmp_path / "log", "".join(f"Dec 31 08:00:00 a kernel: NVRM: {x}\n" for x in lines)))
    assert [(e["time"] - WRITTEN_S, e["uuid"][5:7], e["action"]) for e in events["gpu_events"]] == [
        (-15 * 86_400, "01", "restart_machine"),
        (-15 * 86_400, "02", "restart_machine"),
        (-15 * 86_400, "02", "reset_gpu"),
    ]


def test_a_file_without_rows_says_what_it_held(tmp_path, caplog):
    read(saved(tmp_path / "dmesg", "[    0.000000] Linux version 6.8\n"))
    read(saved(tmp_path / "gpu.csv", SMI + "No devices were found\n"))
    assert "dmesg holds no GPU error" in caplog.text
    assert "gpu.csv holds no samples, but 'No devices were found'" in caplog.text


@pytest.mark.parametrize(
    ("heading", "stamps"),
    [("#Date Time", ("20270114 23:59:59", "20270115 00:00:00")), ("#Time", ("23:59:59", "00:00:00"))],
)
def test_nvidia_smi_dmon(tmp_path, heading, stamps):
    text = f"{heading} gpu pwr gtemp mtemp sm pclk pviol tviol fb pci\n#HH:MM:SS Idx W C C\n"
    text += f" {stamps[0]} 1 300 50 - 90 1980 0 0 100 4\n {stamps[1]} 1 700 50 - 95 1400 40 0 100 6\n"
    first, second = read(saved(tmp_path / "dmon", text))["gpu_samples"]
    assert (first["time"] - WRITTEN_S, second["time"] - WRITTEN_S) == (-8 * 3600 - 1, -8 * 3600)
    check(first, uuid="gpu1", utilization=0.9, memory_temperature_c=None, throttled=False, pcie_replays=None)
    check(
        second, power_watts=700.0, throttle_reasons=["power_cap"], pcie_replays=2, memory_used_bytes=100 << 20
    )


@pytest.mark.parametrize(("blank", "rates"), [("\n", [2]), ("\n\n", [1, 2])], ids=["plain", "-y"])
def test_iostats_averages_since_boot_are_no_sample(tmp_path, blank, rates):
    text = f"Linux 6.8 (gpu-1)\n{blank}" + "".join(f"Device r/s %util\nsda {n} 1\n\n" for n in (1, 2))
    assert [row["read_iops"] for row in read(saved(tmp_path / "io", text))["storage_samples"]] == rates


def test_the_day_of_the_file_settles_the_order_of_its_dates(tmp_path):
    text = "01/02/27 08:00:00\nDevice r/s %util\nsda 1 1\n"
    for days in (-13, 17):
        [row] = read(saved(tmp_path / "io", text, days * 86_400))["storage_samples"]
        assert row["time"] == WRITTEN_S + days * 86_400
    with pytest.raises(InputError, match="may be day/month or month/day"):
        read(saved(tmp_path / "io", text))


def beside_a_capture(path, **settings):
    span = WRITTEN_S * 10**9, (WRITTEN_S + 30) * 10**9
    [source] = read_telemetry([str(path)], Site(telemetry=settings), lambda: span)
    return rows_of(source)["gpu_samples"][0]["time"] - WRITTEN_S


@pytest.mark.parametrize(("hours", "offset"), [(2, "+02:00"), (-8, "-08:00"), (5.5, "+05:30")])
def test_a_log_in_local_time_is_joined_or_gets_the_likely_offset(tmp_path, caplog, hours, offset):
    text = SMI + "".join(smi_row(hours * 3600 + second) for second in (0, 40))
    assert round(beside_a_capture(saved(tmp_path / "as written", text, 40))) == 0
    copied = saved(tmp_path / "copied", text, 99_999)
    assert round(beside_a_capture(copied)) == hours * 3600
    assert f'probably local, at UTC{offset}: set telemetry.timezone = "{offset}"' in caplog.text
    assert round(beside_a_capture(copied, timezone=offset)) == 0


def test_a_long_log_in_local_time_is_not_joined_by_the_wrong_hour(tmp_path):
    path = saved(tmp_path / "gpu.csv", SMI + smi_row(-40_000) + smi_row(40_000), 40_000 + 5 * 3600)
    with pytest.raises(InputError, match=r'Set telemetry.timezone in the site file to "-05:00", or to "UTC"'):
        beside_a_capture(path)


@pytest.mark.parametrize("id", ["1001.0", "1001,00", "1,001", "1.001", "1 001", "1,001.0"])
def test_a_job_id_that_a_spreadsheet_took_for_a_number_is_the_same_job(tmp_path, id):
    text = "JobID;JobName;User;Start;NodeList\n{};train;me;1800000000;a\n1001.0;python;;1800000001;a\n"
    assert read(saved(tmp_path / "a", text.format(id))) == read(saved(tmp_path / "a", text.format(1001)))


@pytest.mark.parametrize(
    ("id", "message"), [("8.01E+06", "has lost its digits"), ("12.345", "may be a step")]
)
def test_a_job_id_that_cannot_be_restored_is_refused(tmp_path, id, message):
    with pytest.raises(InputError, match=f"line 2: the job id .* {message}"):
        read(saved(tmp_path / "a", f"JobID|Start|NodeList\n{id}|1800000000|a\n"))


@pytest.mark.parametrize("kind", ["smi", "bare smi", "dcgmi", "iostat", "prometheus"])
def test_rows_do_not_depend_on_how_much_is_read_at_once(tmp_path, monkeypatch, kind):
    rng = random.Random(kind)
    head, page, row = {
        "smi": (SMI, "", "2027/01/15 08:00:{half:02}, {gpu}, GPU-{gpu}, {value} %\n"),
        "bare smi": ("", "utilization.gpu [%], memory.used\n", "{value} %, 1\n"),
        "dcgmi": ("#Entity RPCTR XIDER\n", "", "GPU {gpu} {value} {half}\n"),
        "iostat": ("Linux 6 (a)\n\n", "2027-01-15T08:00:{n:02}Z\nDevice r/s %util\n", "sd{gpu} {value} 1\n"),
        "prometheus": ("", "", 'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}"}} {value}\n'),
    }[kind]
    text = head
    for n in range(8):
        text += page.format(n=n) + LOST * (rng.random() < 0.3)
        text += "".join(row.format(half=n // 2, gpu=gpu, value=rng.randrange(99)) for gpu in range(3))
    whole = read(path := saved(tmp_path / "log", text))
    assert max(map(len, whole.values())) >= 21
    for size in (30, 101):
        monkeypatch.setattr(loading, "_BLOCK_BYTES", size)
        assert read(path) == whole
