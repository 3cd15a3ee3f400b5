"""Advice drawn from stored rows. Each piece carries its evidence, and thin data gives none."""

from hoplens.advice.balance import placement, replicas
from hoplens.advice.bursts import buffers
from hoplens.advice.capacity import capacity
from hoplens.advice.comparison import compare
from hoplens.advice.data import LEAST_REQUESTS, Advice, Scope, load_requests
from hoplens.advice.kv_cache import DEFAULT_CATCH, kv_cache
from hoplens.advice.objectives import objectives
from hoplens.advice.priority import priority
from hoplens.prose import spelt_out
from hoplens_schemas.site import Site
from hoplens_sql.store import Store

__all__ = ["TOPICS", "Advice", "Scope", "advise", "compare", "render", "silence"]

TOPICS = ("objectives", "kv_cache", "capacity", "priority", "replicas", "buffers", "placement")
MOST_SERVICES = 32
"""Only the busiest get advice on their cache, priorities and balance, unless one is asked for."""


def advise(
    store: Store,
    site: Site,
    scope: Scope | None = None,
    catch: float = DEFAULT_CATCH,
    ttft_ms: float | None = None,
    *,
    forecast: bool = True,
) -> list[Advice]:
    """All advice, in the order of TOPICS. `catch` is the share of next turns that KV cache should outlast.

    `ttft_ms` is an objective to plan capacity for, in place of the site's. Without `forecast`, capacity is
    left out, which takes seconds a model.
    """
    scope = scope or Scope()
    every = load_requests(store, scope)
    pieces = [*objectives(store, every, site), *(capacity(every, site, ttft_ms) if forecast else ())]
    counts = every["service"].value_counts()
    for service in sorted(counts[counts >= LEAST_REQUESTS].index[:MOST_SERVICES]):
        requests = every[every["service"] == service]
        pieces += kv_cache(service, requests, catch)
        pieces += priority(service, requests)
        pieces += replicas(service, requests, site)
    if scope.service is None and scope.model is None:
        pieces += [*buffers(store, scope), *placement(store)]
    return sorted(pieces, key=lambda piece: TOPICS.index(piece.topic))


def silence(pieces: list[Advice], *, compared: bool = False) -> str | None:
    """The sentence that names the topics on which nothing was said."""
    topics = ("comparison",) if compared else TOPICS
    silent = [topic for topic in topics if all(piece.topic != topic for piece in pieces)]
    return f"No advice, for lack of data or of a problem: {', '.join(silent)}." if silent else None


def render(pieces: list[Advice], between: str = "\n\n") -> str:
    """Plain text. Names come from the wire, so control characters are spelt out."""
    blocks = (
        [f"[{p.topic}] {p.subject}", f"  {p.text}", *(f"    - {e}" for e in p.evidence)] for p in pieces
    )
    return between.join("\n".join(map(spelt_out, lines)) for lines in blocks)
