"""The simulation: clients, network, engines and storage, in the order of time.

Each thread of each client is a generator that yields the time at which it wants to go on.
"""

import heapq
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from hoplens.simulator import scenario as layout
from hoplens.simulator.calls import RETRANSMIT_S, Call, Connection, Path, handshake_s
from hoplens.simulator.clients import Client, Dice, Turn, draw_clients
from hoplens.simulator.engine import Engine
from hoplens.simulator.faults import Conditions, conditions_at
from hoplens.simulator.scenario import Scenario

BYTES_PER_TOKEN = 4
KV_BYTES_PER_TOKEN = 1024
"""About a hundredth of a real model's, to keep the captures small. Storage is slower by as much."""
_STORAGE_BYTES_PER_S = 40e6
_CLIENT_BYTES_PER_S = 25e6
_WINDOW_BYTES = 1 << 20
_KEEP_ALIVE_S = 30
_PATIENCE_S = 30
_PROBE_EVERY_S = 10
_DEFAULT_RETENTION_S = 30
_GATEWAY_S = 0.0004


@dataclass(frozen=True)
class Outcome:
    """One request as its client saw it."""

    client: Client
    port: int
    begin_s: float
    sent_s: float
    done_s: float
    wait_s: float | None
    """From its first byte sent to the first content received."""
    storage_s: float
    returning: bool
    """Whether it continued a conversation."""


class Cluster:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.clients = draw_clients(scenario)
        self.engines = {node: Engine() for node in scenario.nodes}
        self.calls: list[Call] = []
        self.outcomes: list[Outcome] = []
        self._addresses = scenario.nodes
        self._dice = Dice(scenario.seed, 3)
        self._ports: dict[str, int] = {}
        self._storage_pools: dict[str, list[Connection]] = {node: [] for node in scenario.nodes}

    def run(self) -> None:
        processes = [self._thread(client, n) for client in self.clients for n in range(len(client.threads))]
        processes += [self._probes(node) for node in self.engines]
        queue = [(next(process), n) for n, process in enumerate(processes)]
        heapq.heapify(queue)
        while queue and queue[0][0] < self.scenario.duration_s:
            n = heapq.heappop(queue)[1]
            if (time_s := next(processes[n], None)) is not None:
                heapq.heappush(queue, (time_s, n))
        self._bursts()

    def _at(self, node: str, time_s: float) -> Conditions:
        return conditions_at(self.scenario.faults, node, time_s)

    def _connect(self, address: str, server: tuple[str, int], tls: bool) -> Connection:
        port = self._ports[address] = self._ports.get(address, int(self._dice.between(0, 28_000))) + 1
        sequence = [int(self._dice.between(0, 2**32)) for _ in range(2)]
        return Connection((address, 32_768 + port % 28_000), server, tls, sequence)

    def _record(self, call: Call, closed_s: float) -> None:
        call.connection.last, call.closed_s = call, closed_s
        self.calls.append(call)

    def _path(self, client_s: float, conditions: Conditions, request_bytes: int, dice: Dice) -> Path:
        client_s = dice.around(client_s, 0.03) + conditions.client_delay_s
        between_s = dice.around(0.00002, 0.2) + conditions.switch_delay_s
        rate = min(_CLIENT_BYTES_PER_S, _WINDOW_BYTES / (2 * (client_s + between_s)))
        lost = dice.chance(1 - (1 - conditions.switch_loss) ** min(request_bytes / 1448 + 1, 3))
        loss = (conditions.switch_loss, lost, conditions.tap_loss)
        return Path("edge", "cluster", client_s, between_s, 0.00003, rate, 1448, *loss)

    def _thread(self, client: Client, thread: int) -> Iterator[float]:
        media = client.workload == "U3"
        ports = (
            (layout.MEDIA_PLAIN_PORT, layout.MEDIA_TLS_PORT)
            if media
            else (layout.PLAIN_PORT, layout.TLS_PORT)
        )
        server = (self._addresses[client.node], ports[client.tls])
        outside = (layout.GATEWAY_OUTSIDE.format(1 + media), server[1]) if self.scenario.gateway else server
        kind: Literal["media", "stream", "whole"] = (
            "media" if media else "stream" if client.streamed else "whole"
        )
        dice, done_s, closed_s = Dice(self.scenario.seed, 4, client.number, thread), client.start_s, -1e9
        for turn in client.threads[thread]:
            yield (now_s := max(done_s + turn.pause_s, client.start_s + turn.at_s))
            if opens := now_s >= closed_s:
                outer = self._connect(client.address, outside, client.tls)
                inner = self._connect(layout.GATEWAY_INSIDE, server, client.tls)
            size, conditions = turn.prompt_tokens * BYTES_PER_TOKEN, self._at(client.node, now_s)
            path = self._path(client.delay_s, conditions, size, dice)
            call = Call(outer, path, kind, now_s + opens * handshake_s(path, client.tls), size, opens)
            call.prompt_tokens, call.output_tokens = turn.prompt_tokens, turn.output_tokens
            call.answer_bytes = turn.media_bytes or turn.output_tokens * BYTES_PER_TOKEN
            call.jitter_seed = int(dice.between(0, 2**31))
            call.received_s = call.sent_s + path.transfer_s(size) + path.request_lost * RETRANSMIT_S
            served = self._through_gateway(call, inner, conditions) if self.scenario.gateway else call
            storage_s = yield from self._serve(served, client, turn, dice)
            if served.first_s is None:
                done_s = closed_s = max(call.sent_s + _PATIENCE_S, served.received_s + 1)
                wait_s = None
            else:
                if served is not call:
                    back_s = served.path.one_way_s + _GATEWAY_S + conditions.gateway_delay_s
                    call.first_s, call.last_s = served.first_s + back_s, served.last_s + back_s
                    call.status = served.status
                done_s = (
                    call.last_s + path.transfer_s(turn.media_bytes + 1000) + (path.loss > 0) * RETRANSMIT_S
                )
                closed_s = done_s + _KEEP_ALIVE_S
                wait_s = (call.first_s or 0) + path.one_way_s - call.sent_s
            if served is not call:
                self._record(served, closed_s + path.one_way_s)
            self._record(call, closed_s)
            outcome = (
                outer.client[1],
                call.begin_s,
                call.sent_s,
                done_s,
                wait_s,
                storage_s,
                turn.reused_tokens > 0,
            )
            self.outcomes.append(Outcome(client, *outcome))

    def _through_gateway(self, call: Call, inner: Connection, conditions: Conditions) -> Call:
        """Cut the call at the gateway, which takes in a whole request before it passes it on."""
        call.path = call.path._replace(far=None, far_tap_loss=0)
        path = Path(None, "cluster", 0.00002, 0, 0.00003, 1e9, far_tap_loss=conditions.tap_loss)
        sent_s = call.received_s + _GATEWAY_S + conditions.gateway_delay_s
        sent_s += call.opens * handshake_s(path, inner.tls)
        received_s = sent_s + path.transfer_s(call.request_bytes)
        return replace(call, connection=inner, path=path, sent_s=sent_s, received_s=received_s)

    def _serve(self, call: Call, client: Client, turn: Turn, dice: Dice) -> Generator[float, None, float]:
        """Fill in the answer's times, and return the time spent on storage."""
        yield (now_s := call.received_s)
        engine, conditions = self.engines[client.node], self._at(client.node, now_s)
        if conditions.hung:
            return 0
        if conditions.xid:
            call.status, call.first_s, call.last_s = 500, now_s + 0.003, now_s + 0.003
            return 0
        cached, storage_s = turn.reused_tokens, 0.0
        if not engine.has_cached(client.number, now_s, conditions) and cached:
            if self.scenario.kv_offload:
                storage_s = (
                    self._storage(client.node, "get", now_s + 0.001, cached * KV_BYTES_PER_TOKEN) - now_s
                )
                yield (now_s := now_s + storage_s)
            else:
                cached = 0
        work = engine.run(turn, cached, now_s, conditions, dice)
        call.first_s, call.last_s = work.first_s if call.kind == "stream" else work.last_s, work.last_s
        if client.workload in ("U2", "A1"):
            retention_s = self.scenario.kv_retention_s.get(client.workload, _DEFAULT_RETENTION_S)
            tokens = turn.prompt_tokens + turn.output_tokens
            engine.keep(client.number, tokens, work.last_s + retention_s)
            if self.scenario.kv_offload:
                self._storage(client.node, "put", work.last_s + 0.002, (tokens - cached) * KV_BYTES_PER_TOKEN)
        return storage_s

    def _storage(self, node: str, kind: Literal["get", "put"], now_s: float, size: int) -> float:
        """Read or write KV cache on an idle connection, and return when that ends."""
        pool, conditions = self._storage_pools[node], self._at(node, now_s)
        idle = next((c for c in pool if c.last and c.last.last_s + 0.01 < now_s), None)
        if idle is None:
            pool.append(self._connect(self._addresses[node], layout.STORE, False))
        # The node's offloads join segments into frames of 64 KB.
        path = Path("cluster", "storage", 0.00003, 0.00002, 0.00003, _STORAGE_BYTES_PER_S, 65_000)
        call = Call(idle or pool[-1], path, kind, now_s, size if kind == "put" else 0, idle is None)
        call.answer_bytes = size - call.request_bytes
        call.received_s = now_s + path.transfer_s(call.request_bytes)
        call.first_s = call.received_s + self._dice.around(0.003, 0.2) + conditions.storage_delay_s
        call.last_s = call.first_s + path.transfer_s(call.answer_bytes)
        self._record(call, self.scenario.duration_s + _PATIENCE_S)
        return call.last_s

    def _probes(self, node: str) -> Iterator[float]:
        dice = Dice(self.scenario.seed, 5, list(self.engines).index(node))
        port = layout.MEDIA_PLAIN_PORT if node == list(self.engines)[-1] else layout.PLAIN_PORT
        now_s = dice.between(0.5, _PROBE_EVERY_S)
        while True:
            yield now_s
            path = self._path(0.0002, self._at(node, now_s), 0, dice)._replace(loss=0, request_lost=False)
            call = Call(
                self._connect(layout.PROBER, (self._addresses[node], port), False), path, "probe", now_s, 0
            )
            call.opens, call.received_s = True, now_s + path.transfer_s(0)
            call.first_s = call.last_s = call.received_s + dice.around(0.001, 0.2)
            self._record(call, call.last_s + path.transfer_s(1000))
            now_s += _PROBE_EVERY_S

    def _bursts(self) -> None:
        """Other machines push data at a node, each at four times the rate of its port."""
        path = Path("edge", None, 0.00002, 0.00002, 0.00003, 4 * layout.PORT_GBIT * 1e9 / 8, 8948)
        for fault in self.scenario.faults:
            conditions, now_s = fault.conditions, fault.start_s
            while conditions.burst_senders and (now_s := now_s + self._dice.between(0.5, 3)) < fault.end_s:
                for node in [fault.node] if fault.node else self.engines:
                    size = int(self._dice.around(conditions.burst_bytes, 0.4))
                    for n in range(conditions.burst_senders):
                        connection = self._connect(f"10.30.9.{n + 1}", (self._addresses[node], 29_500), False)
                        call = Call(connection, path, "bulk", now_s + self._dice.between(0, 1e-5), size, True)
                        self._record(call, now_s + 0.01)
