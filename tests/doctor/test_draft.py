import pytest

from hoplens.doctor.draft import draft_site
from hoplens.doctor.sample import take_sample
from hoplens_schemas.site import Site, load_site
from tests.support import corpus, packets
from tests.support.cli import hoplens


def drafted(taps, folder):
    path = folder / "site.toml"
    path.write_text(
        draft_site({tap: take_sample(tap, str(at), Site(), 1) for tap, at in taps.items()}, Site())
    )
    return load_site(path)


@pytest.mark.parametrize("name", ["stream-plain", "stream-h2", "slow-storage", "incast", "grpc", "ipv6"])
def test_names_the_recordings_servers_and_stores(name, tmp_path):
    truth, taps, _ = corpus.recording(corpus.folder_of(name))
    site = drafted(taps, tmp_path)
    assert list(map(str, site.server_endpoints)) == truth["servers"]
    assert list(map(str, site.storage_endpoints)) == truth["storage"]
    assert site.taps.keys() == taps.keys()
    assert not site.address_maps


def test_finds_a_store_without_a_storage_tap(tmp_path):
    truth, taps, _ = corpus.recording(corpus.folder_of("slow-storage"))
    site = drafted({"cluster": taps["cluster"]}, tmp_path)
    assert list(map(str, site.storage_endpoints)) == truth["storage"]


@pytest.mark.parametrize("mode", ["nat", "proxy"])
def test_finds_the_gateway(mode, tmp_path):
    _, taps, written = corpus.recording(corpus.folder_of(mode))
    (found,) = drafted(taps, tmp_path).address_maps.values()
    assert found == written.address_maps["balancer"].model_copy(update={"trusted": False})


def test_other_servers_and_odd_routes_stay_comments(tmp_path):
    web = packets.Connection(server="10.0.9.9", ports=(40001, 80)).open()
    web.ask(0, packets.post('/a"]\x1b[nodes.x]')).say(5, packets.whole())
    capture = tmp_path / "edge.pcap"
    capture.write_bytes(packets.pcap(packets.in_order(web, packets.chat(packets.Connection().open()))))
    done = hoplens("doctor", "--draft-site", capture, "--server", "192.0.2.1")
    assert (done.returncode, done.stderr) == (0, "")
    assert "# 10.0.9.9:80: " in done.stdout
    assert "\x1b" not in done.stdout
    (tmp_path / "site.toml").write_text(done.stdout)
    site = load_site(tmp_path / "site.toml")
    assert (list(map(str, site.server_endpoints)), list(site.nodes)) == (["10.0.2.5:8000"], ["node-1"])
