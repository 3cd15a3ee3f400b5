import codecs

import pytest

from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Endpoint, load_site
from hoplens_schemas.site.values import parse_rate

SITE = """# Köln
link_rate = "100Gbit"
[taps.tor-a]
role = "edge"
[ports.rack]
addresses = ["10.0.2.0/24"]
rate = "25 Gbps"
[services.chat]
endpoints = ["10.0.2.0/24:8000", "[fd00::5]:8000"]
[services.code]
endpoints = "10.0.2.9:8000"
[nodes.gpu-3]
addresses = ["10.0.2.5"]
gpus = [0, 1]
[storage.kv]
endpoints = ["10.0.3.7"]
"""


def loaded(tmp_path, data, **flags):
    path = tmp_path / "site.toml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return load_site(path, **flags)


def test_site_answers_with_the_most_specific_name(tmp_path):
    site = loaded(tmp_path, SITE)
    assert [
        site.service_of(*e)
        for e in (("10.0.2.5", 8000), ("10.0.2.9", 8000), ("fd00::5", 8000), ("10.0.2.5", 1))
    ] == ["chat", "code", "chat", None]
    assert (site.node_of("10.0.2.5"), site.node_of("10.0.2.6"), site.storage_of("10.0.3.7", 9)) == (
        "gpu-3",
        "10.0.2.6",
        "kv",
    )
    assert (site.role_of("tor-a"), site.role_of("cluster"), site.nodes["gpu-3"].gpus) == (
        "edge",
        "cluster",
        ("0", "1"),
    )


def test_flags_add_to_the_file(tmp_path):
    site = loaded(tmp_path, SITE, servers=[":9"], link_rate="10G")
    assert (str(site.server_endpoints[0]), len(site.server_endpoints), site.link_rate) == (":9", 4, 1e10)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + SITE.encode(),
        SITE.replace("\n", "\r\n"),
        SITE.encode("utf-16"),
        SITE.encode("cp1252"),
    ],
)
def test_file_saved_on_windows_reads_the_same(tmp_path, data):
    assert loaded(tmp_path, data) == loaded(tmp_path, SITE)


def test_a_name_in_a_code_page_is_refused(tmp_path):
    with pytest.raises(InputError, match="not UTF-8 text; save it as UTF-8"):
        loaded(tmp_path, '[nodes."Köln"]'.encode("cp1252"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[services.chat]\nendpoint = "10.0.0.1"',
            "services.chat.endpoint: unknown key; did you mean endpoints?",
        ),
        ('[taps.a]\nrole = "egde"', "taps.a.role: expected 'edge', 'cluster' or 'storage', got 'egde'"),
        ("[taps.a]", "taps.a.role: expected edge, cluster or storage"),
        (
            '[ports.p]\naddresses = ["10.0.0.1"]\nrate = "100GB"',
            "ports.p.rate: expected a rate in bits per second",
        ),
        ('[ports.p]\naddresses = ["10.0.0.1"]', "ports.p.rate: this key is required"),
        ('servers = ["10.0.0.1", "gpu-3:80"]', "servers[1]: expected an IP address with an optional port"),
        ('[[services]]\nname = "chat"', "services: expected a table"),
        ("[capture]\nmax_flows = 0", "capture.max_flows: expected greater than or equal to 1, got 0"),
        (
            'servers = ["10.0.0.1"]\nstorage_servers = ["10.0.0.1"]',
            "10.0.0.1 is named both as a server and as storage",
        ),
        (
            "a = 1\nlink_rate = 100Gbit",
            "not valid TOML: Expected newline or end of document after a statement (at line 2",
        ),
    ],
)
def test_wrong_site_file_names_the_key_and_what_was_expected(tmp_path, text, message):
    with pytest.raises(InputError) as caught:
        loaded(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path / 'site.toml'}: {message}")


@pytest.mark.parametrize(
    "text", ["10.0.0.1", "10.0.0.1:80", "10.0.0.0/24:80", "fd00::1", "[fd00::1]:80", "[fd00::/64]:80", ":80"]
)
def test_endpoint_prints_as_it_was_written(text):
    assert str(Endpoint.parse(text)) == text


@pytest.mark.parametrize(
    "text", ["", "10.0.0.1:", "10.0.0.1:0", "10.0.0.1:65536", "10.0.0", "http://10.0.0.1", "10.0.0.1:٨٠"]
)
def test_what_is_no_endpoint(text):
    with pytest.raises(ValueError, match="expected an IP address"):
        Endpoint.parse(text)


@pytest.mark.parametrize(
    "text", ["2.5Gbit", "2500mbit", "2.5 Gbit/s", "2.5Gbps", "2.5Gb/s", "2.5GbE", "2.5G", 2_500_000_000]
)
def test_rate_spellings(text):
    assert parse_rate(text) == 2.5e9


@pytest.mark.parametrize("text", ["100", 100, "2,5Gbit", "1GB", "1GB/s", "-1G", True, float("nan")])
def test_ambiguous_rate_is_refused(text):
    with pytest.raises(ValueError, match="bits per second"):
        parse_rate(text)
