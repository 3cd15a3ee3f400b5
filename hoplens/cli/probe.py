"""`hoplens probe`."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from hoplens.arguments import parse_duration
from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError

if TYPE_CHECKING:
    from hoplens_collectors.probes.results import Result
    from hoplens_collectors.publish.publisher import Publisher
    from hoplens_schemas.site import Site
    from hoplens_sql.store import Store

FOUND_FAULT = 1
_PAUSE_S = 0.1
"""Between two replicas, which bounds the rate."""
_PATHS = """
WITH (SELECT max(time) FROM probes WHERE kind = 'network' AND time <= now() + 60) AS latest
SELECT node AS source, target,
    toUInt32(ifNull(sum(sent), 0)) AS probed, toUInt32(ifNull(sum(lost), 0)) AS missing,
    median(latency_ms) AS wire_ms, median(target_delay_ms) AS host_ms
FROM probes WHERE kind = 'network' AND time >= latest - toIntervalSecond({last:UInt32})
GROUP BY source, target
"""

_Node = Annotated[
    str | None, Option(envvar="HOPLENS_NODE", metavar="NAME", help="This machine. Default: its host name.")
]
_Discovered = Annotated[bool, Option("--discovered", help="Also those that discovery has stored in --db.")]


def replica(
    targets: Annotated[list[str] | None, Argument(metavar="[NAME=]URL...", help="The replicas.")] = None,
    discovered: _Discovered = False,
    model: Annotated[str | None, Option(metavar="NAME", help="Default: the first that each lists.")] = None,
    token_file: Annotated[Path | None, Option(metavar="FILE", exists=True, help="Holds an API key.")] = None,
    ca_file: Annotated[
        Path | None, Option(metavar="FILE", exists=True, help="Certificates to trust.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", min=0.1, max=600, help="For each request.")] = 10,
    node: _Node = None,
    db: options.Db = options.DEFAULT_DB,
    config: options.Config = None,
    kafka: live_options.Kafka = None,
    out: live_options.Out = None,
) -> None:
    """Connect to each replica in turn and ask for one token. Exits 1 if one fails or is slow."""
    from hoplens import probe_targets
    from hoplens_collectors.probes import replica as probes

    specs, (site, name) = targets or [], _site_and_node(config, node)
    if discovered:
        with _database(db) as store:
            specs = [*(f"{pod}={at}" for pod, at in probe_targets.discovered_replicas(store).items()), *specs]
    if not (urls := probe_targets.replica_urls(specs)):
        raise InputError("no replica to probe: name one as HOST:PORT, or run discovery and give --discovered")
    replicas = [probes.Replica(own, url, model, token_file, ca_file) for own, url in urls.items()]
    results = []
    for own in replicas:
        results.append(probes.probe(own, timeout))
        time.sleep(_PAUSE_S)
    _finish(
        "replica", name, results, list(probes.compare(results, replicas)), _outlet(name, site, kafka, out)
    )


def host(
    root: Annotated[Path, Option(metavar="DIR", help="Stands in for / when reading sys/.")] = Path("/"),
    node: _Node = None,
    config: options.Config = None,
    kafka: live_options.Kafka = None,
    out: live_options.Out = None,
) -> None:
    """Measure the links to this machine's idle GPUs and RDMA NICs. Exits 1 if one is slow."""
    from hoplens_collectors.probes import host as probes

    site, name = _site_and_node(config, node)
    try:
        results = probes.probe(str(root.absolute()).rstrip("/"))
    except OSError as error:
        raise InputError(f"cannot list this machine's GPUs: {error}") from error
    if not results:
        raise InputError("this machine shows no NVIDIA GPU and no RDMA device")
    _finish("host", name, results, list(probes.findings(name, results)), _outlet(name, site, kafka, out))


def network(
    nodes: Annotated[
        list[str] | None, Argument(metavar="NAME=ADDR[:PORT]...", help="The mesh, this machine included.")
    ] = None,
    discovered: _Discovered = False,
    rate: Annotated[float, Option(metavar="N", min=0.1, max=200, help="Probes a second, in all.")] = 50,
    interval: Annotated[float, Option(metavar="SECONDS", min=1, max=600, help="Length of a round.")] = 10,
    count: Annotated[int | None, Option(metavar="N", min=1, help="Stop after N rounds.")] = None,
    node: _Node = None,
    db: options.Db = options.DEFAULT_DB,
    config: options.Config = None,
    kafka: live_options.Kafka = None,
    out: live_options.Out = None,
    listen: live_options.Listen = None,
) -> None:
    """Probe the other nodes over UDP, and answer them. Run it on each, with the same list."""
    from hoplens import probe_targets
    from hoplens_collectors.probes import network as probes
    from hoplens_collectors.probes.results import report
    from hoplens_collectors.service import run_service

    site, name = _site_and_node(config, node)
    addresses = probe_targets.node_addresses(nodes or [], probes.PORT)
    if discovered:
        with _database(db) as store:
            addresses = probe_targets.discovered_nodes(store, probes.PORT) | addresses
    if name not in addresses or len(addresses) < 2:
        raise InputError(f"the mesh needs two nodes or more, and this one ({name}) among them; see --node")
    with (
        run_service("probe", listen) as service,
        _outlet(name, site, kafka, out) as publisher,
        closing(probes.rounds(name, addresses, rate, interval, service.stop)) as rounds,
    ):
        done = itertools.count(1)
        for results in rounds:
            found = list(probes.findings(name, results))
            if publisher:
                publisher.publish(report("network", name, time.time_ns(), results, found))
            _print(() if publisher else results, (text for _, text in found))
            if results and next(done) == count:
                break


def mesh(
    last: Annotated[str, Option(metavar="TIME", help="How much of the latest results to use.")] = "5m",
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Name the node or link that the stored mesh's bad paths share. Exits 1 if there is one."""
    from hoplens_collectors.probes.mesh import locate
    from hoplens_collectors.probes.results import Result

    seconds = min(round(parse_duration("--last", last)), 2**31)
    with _database(db) as store:
        paths = [
            Result(
                "round_trip",
                row["target"],
                row["source"],
                sent=row["probed"],
                lost=row["missing"],
                latency_ms=row["wire_ms"],
                target_delay_ms=row["host_ms"],
            )
            for row in store.rows(_PATHS, {"last": seconds})
        ]
    if not paths:
        raise InputError("no results are stored: run `hoplens probe network` with --kafka on each node")
    faults = list(locate(paths))
    _print((), faults or [f"All {len(paths)} paths are good."])
    raise typer.Exit(FOUND_FAULT * bool(faults))


def _site_and_node(config: Path | None, node: str | None) -> tuple["Site", str]:
    from hoplens.host_names import host_names
    from hoplens_schemas.site import load_site

    return (site := load_site(config)), host_names(site, node).node


@contextmanager
def _database(db: str) -> Iterator["Store"]:
    from hoplens_sql.store import Store, query_errors

    with query_errors(), Store(db, create=False) as store:
        yield store


def _outlet(
    node: str, site: "Site", kafka: str | None, out: Path | None
) -> AbstractContextManager["Publisher | None"]:
    from hoplens_collectors.publish import open_publisher

    return (
        open_publisher(f"probe/{node}", kafka=kafka, out=out, settings=site.worker)
        if kafka or out
        else nullcontext()
    )


def _finish(
    kind: str,
    node: str,
    results: Sequence["Result"],
    found: Sequence[tuple[str, str]],
    outlet: AbstractContextManager["Publisher | None"],
) -> None:
    from hoplens_collectors.probes.results import report

    _print(results, (text for _, text in found))
    with outlet as publisher:
        if publisher:
            publisher.publish(report(kind, node, time.time_ns(), results, found))
    raise typer.Exit(FOUND_FAULT * bool(found))


def _print(results: Iterable["Result"], sentences: Iterable[str]) -> None:
    from hoplens.prose import spelt_out

    for result in results:
        figures = [f"{result.latency_ms:.4g} ms"] if result.latency_ms is not None else []
        figures += [f"{result.bytes_per_s / 1e9:.1f} GB/s"] if result.bytes_per_s is not None else []
        print(
            spelt_out(f"{result.verdict:8}{result.test} {result.path}: {result.detail or ', '.join(figures)}")
        )
    for sentence in sentences:
        print(spelt_out(sentence), flush=True)


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Test a path that carries no traffic.", no_args_is_help=True, rich_markup_mode=None
    )
    for command in (replica, network, mesh, host):
        group.command()(command)
    app.add_typer(group, name="probe")
