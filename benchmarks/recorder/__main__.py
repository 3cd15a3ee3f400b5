"""Run as root: python -m benchmarks.recorder --out tests/recordings --model FILE.gguf [SCENARIO]...

It needs Debian's nginx, libnginx-mod-http-echo, tcpdump, iproute2 and nftables, llama.cpp's llama-server, and
uvicorn, starlette, httpx[http2], grpcio and backports.zstd. Only `concurrent` runs a model, which was
SmolLM2-135M-Instruct. In the others a timer paces the tokens.
"""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backports import zstd

from benchmarks.recorder.network import Network

_PORT, _APP_PORT, _MODEL_PORT, _STORE_PORT = 8443, 8000, 8081, 9000
_DELAYS_MS = {"storage": 300, "gateway": 100, "switch": 40}
_NGINX = """load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
user root; daemon off; master_process off; pid {name}.pid; events {{}}
http {{ access_log off; client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
uwsgi_temp_path tmp; scgi_temp_path tmp; server {{ root .; {server} }} }}"""
_TLS = "ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;"
_PASS = "proxy_pass http://{upstream}; proxy_http_version 1.1; proxy_buffering off;"


@dataclass(frozen=True)
class Scenario:
    clients: int = 8
    client: str = "http1"
    tls: tuple[str, ...] = ("1.3",)
    front: str = "uvicorn"
    """Who the clients talk to: uvicorn itself, nginx on the server, or a proxy or nat on the switch."""
    gap_ms: float = 20
    fault: str | None = None
    model: bool = False
    resume: bool = False
    ipv6: bool = False


SCENARIOS = {
    "concurrent": Scenario(front="nginx", fault="storage", model=True),
    "proxy": Scenario(front="proxy", fault="gateway"),
    "nat": Scenario(front="nat", tls=("",)),
    "resumption": Scenario(front="nginx", tls=("1.2", "1.3"), resume=True),
    "ipv6": Scenario(fault="switch", ipv6=True),
    "fast-tokens": Scenario(gap_ms=5),
    "grpc": Scenario(client="grpc", tls=("",)),
    "multiplexed": Scenario(client="http2", front="nginx"),
}


def _nginx(net: Network, host: str, port: int, server: str) -> None:
    (net.work / f"{host}.conf").write_text(_NGINX.format(name=host, server=server))
    net.start(host, ["nginx", "-p", net.work, "-c", f"{host}.conf", "-e", "stderr"])
    net.await_port(host, port)


def _start_store(net: Network) -> str:
    (net.work / "blocks").mkdir()
    for number in range(8):
        (net.work / "blocks" / str(number)).write_bytes(bytes(100_000 + 50_000 * number))
    late = f"echo_sleep {_DELAYS_MS['storage'] / 1000}; echo_exec /blocks/$block;"
    healthy = "if (!-f $document_root/fault) { rewrite ^ /blocks/$block last; }"
    listen = net.endpoint("store", _STORE_PORT)
    _nginx(
        net,
        "store",
        _STORE_PORT,
        f"listen {listen}; location ~ ^/kv/(?<block>[0-9]+)$ {{ {healthy} {late} }}",
    )
    return listen


def _start_model(net: Network, scenario: Scenario, args: argparse.Namespace) -> str:
    options = f"-t 1 -tb 1 -np {scenario.clients} -c 4096 --host 127.0.0.1 --port {_MODEL_PORT}"
    net.start("server", ["nice", "-n", "10", args.llama_server, "-m", args.model, *options.split()])
    net.await_port("server", _MODEL_PORT)
    net.run(
        "server", f"curl -sf --noproxy * --retry 60 --retry-delay 1 http://127.0.0.1:{_MODEL_PORT}/health"
    )
    return f"http://127.0.0.1:{_MODEL_PORT}"


def _start_front(net: Network, scenario: Scenario) -> str:
    """Returns what the site file needs to know of it."""
    outside, inside = net.endpoint("client", _PORT, 1), net.endpoint("server", _APP_PORT)
    if scenario.front == "nginx":
        listen = f"listen {net.endpoint('server', _PORT)} ssl {'http2' * (scenario.client == 'http2')};"
        _nginx(net, "server", _PORT, f"{listen} {_TLS} location / {{ {_PASS.format(upstream=inside)} }}")
    elif scenario.front == "proxy":
        late = f"echo_sleep {_DELAYS_MS['gateway'] / 1000}; echo ok;"
        check = f"if (!-f $document_root/fault) {{ return 200; }} {late}"
        forward = f"auth_request /check; {_PASS.format(upstream=inside)}"
        forward += " proxy_set_header X-Forwarded-For $remote_addr;"
        _nginx(
            net,
            "switch",
            _PORT,
            f"listen {outside} ssl; {_TLS} location = /check {{ {check} }} location / {{ {forward} }}",
        )
    elif scenario.front == "nat":
        inbound = (
            f"chain inbound {{ type nat hook prerouting priority -100; tcp dport {_PORT} dnat to {inside}; }}"
        )
        outbound = (
            'chain outbound { type nat hook postrouting priority 100; oifname "cluster" masquerade random; }'
        )
        net.run("switch", "nft -f -", f"table ip balancer {{\n{inbound}\n{outbound}\n}}\n")
    if scenario.front not in ("proxy", "nat"):
        return ""
    sides = f'outside = "{outside}"\ninside = ["{inside}"]'
    return f'[address_maps.balancer]\n{sides}\nmode = "{scenario.front}"\ntrusted = true\n'


def record(name: str, net: Network, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    scenario = SCENARIOS[name]
    net.build(scenario.clients)
    certificate = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=inference.test"
    certificate += " -keyout key.pem -out cert.pem"
    subprocess.run(certificate.split(), cwd=net.work, check=True, capture_output=True)
    direct = scenario.front == "uvicorn"
    store = _start_store(net) if scenario.fault == "storage" else None
    server = {
        "host": net.address("server"),
        "port": _PORT if direct else _APP_PORT,
        "tls": direct and any(scenario.tls),
        "grpc": scenario.client == "grpc",
        "gap_ms": scenario.gap_ms,
        "store": store and f"http://{store}",
        "upstream": scenario.model and _start_model(net, scenario, args),
    }
    net.script("server", "server", json.dumps(server))
    net.await_port("server", _PORT if direct else _APP_PORT)
    site = _start_front(net, scenario)
    if scenario.fault == "switch":
        net.delay_between_taps(_DELAYS_MS["switch"])
    for tap in ("edge", "cluster", *(["storage"] if store else [])):
        net.capture(tap)
    host, number = ("client", 1) if site else ("server", 10)
    client = vars(scenario) | {
        "host": net.address(host, number),
        "port": _PORT,
        "sources": [net.address("client", 10 + n) for n in range(scenario.clients)],
        "framings": ["vllm"] if scenario.model else ["vllm", "triton", "sglang"],
        "turns": 3,
        "seed": f"{args.seed}/{name}",
    }
    clients = net.script("client", "client", json.dumps(client), stdout=subprocess.PIPE)
    requests = [json.loads(line) for line in clients.communicate()[0].splitlines()]
    if clients.returncode:
        raise SystemExit((net.work / "client.log").read_text())
    if store:
        fetches = dict(map(json.loads, (net.work / "fetches.jsonl").read_text().splitlines()))
        requests = [request | {"storage_ms": round(fetches[request["id"]], 3)} for request in requests]
    fault = scenario.fault and {
        "hop": scenario.fault,
        "start_ns": int((net.work / "fault").read_text()),
        "added_ms": _DELAYS_MS[scenario.fault] * (2 if scenario.fault == "switch" else 1),
    }
    truth = {
        "servers": [net.endpoint(host, _PORT, number)],
        "storage": [store] if store else [],
        "tokens": "llama.cpp" if scenario.model else f"a timer, {scenario.gap_ms} ms apart",
        "fault": fault,
        "tcpdump": net.end_captures(),
        "requests": sorted(requests, key=lambda request: request["start_ns"]),
    }
    return truth, site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"default: all of {', '.join(SCENARIOS)}")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", help="a GGUF file, for the scenario `concurrent`")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--seed", default="1")
    args = parser.parse_args()
    for name in args.scenarios or SCENARIOS:
        began, folder = time.monotonic(), args.out / name
        with tempfile.TemporaryDirectory() as work:
            with Network(Path(work), SCENARIOS[name].ipv6) as net:
                truth, site = record(name, net, args)
            folder.mkdir(parents=True, exist_ok=True)
            for tap in truth["tcpdump"]:
                (folder / f"{tap}.pcap.zst").write_bytes(
                    zstd.compress(Path(work, f"{tap}.pcap").read_bytes(), 19)
                )
        (folder / "truth.json").write_text(json.dumps(truth).replace(', {"', ',\n{"') + "\n")
        if site:
            (folder / "site.toml").write_text(site)
        print(f"{name}: {len(truth['requests'])} requests in {time.monotonic() - began:.0f} s", flush=True)


main()
