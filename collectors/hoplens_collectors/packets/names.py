"""Which text from the wire is kept: only what is known to be safe, in the spelling that is known."""

import fnmatch
import hashlib
import re
import tomllib
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files
from typing import NamedTuple

from hoplens_collectors.packets.state.exchange import ROUTE_BYTES
from hoplens_schemas.site import Site

MAX_ROUTES = 10_000
MAX_MODELS = 1_000
MAX_TENANTS = 10_000
OTHER = "(other)"
MASK = "*"

_KNOWN = tomllib.loads(files(__package__).joinpath("known_names.toml").read_text("utf-8"))
PROBE_AGENTS, PROBE_METHODS = _KNOWN["probe_agents"], _KNOWN["probe_methods"]

_SCHEME_AND_HOST = re.compile(r"^[a-zA-Z]+://[^/]*")
_PROBE_ROUTE = re.compile(
    "(?:{})/?$".format("|".join(re.escape(r).replace(r"\*", "[^/:]*") for r in _KNOWN["probe_routes"]))
)
# It begins with no sign, since a spreadsheet would run what does.
_NAME = re.compile(r"[\w/.][\w .:/@+=,-]*")
_CREDENTIAL = re.compile(
    r"(?<![A-Za-z0-9])(?:[spr]k[-_]|hf_|nvapi-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|gsk_|xai-|AKIA|ASIA|AIza|eyJ)"
    r"[\w.-]{8}|(?i:^bearer |^basic )|://[^/]*@"
)
# No word in a model's name is so long. A snapshot's hash is, and so is a key.
_RANDOM = re.compile(r"[A-Za-z0-9]{24,}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
# Keys with signs in them fall into shorter runs, but those switch between cases and digits as words do not.
_LONG_WORD = re.compile(r"[A-Za-z0-9]{12,}")
_SWITCH = re.compile(r"[a-z](?=[A-Z])|[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])")


class Vocabulary:
    """Words, some with wildcards. A match gives the word as it is listed, so no other text gets through."""

    def __init__(self, words: Iterable[str]) -> None:
        listed = [word for word in dict.fromkeys(words) if word != MASK]
        self._exact = {word.lower(): word for word in reversed(listed)} | {word: word for word in listed}
        self._patterns = [word for word in listed if MASK in word or "?" in word]
        self._expression = re.compile(
            "|".join(
                f"(?P<w{n}>{fnmatch.translate(p.replace('[', '[[]'))})" for n, p in enumerate(self._patterns)
            ),
            re.IGNORECASE,
        )

    def __call__(self, text: str) -> str:
        word = self._exact.get(text, self._exact.get(text.lower()))
        if word is not None:
            return word
        match = self._expression.match(text)
        return self._patterns[int(match.lastgroup[1:])] if match and match.lastgroup else MASK


class Bounded:
    """Bounds a tap's distinct names of one kind, so that no client can flood the store's dictionaries."""

    def __init__(self, limit: int) -> None:
        self.known: set[str] = set()
        self._limit = limit

    def __call__(self, name: str | None) -> str | None:
        if name is None or name in self.known:
            return name
        if len(self.known) >= self._limit:
            return OTHER
        self.known.add(name)
        return name


class Route(NamedTuple):
    text: str | None
    is_probe: bool


class Names:
    """One tap's. The site's own words come first, so that its workload rules match what is kept."""

    def __init__(self, site: Site) -> None:
        rules = site.workloads.rules
        routes = [*site.capture.routes, *(route for rule in rules for route in rule.routes)]
        routes += _KNOWN["inference_routes"] + _KNOWN["probe_routes"]
        agents = [*site.capture.user_agents, *(agent for rule in rules for agent in rule.user_agents)]
        self._segments = Vocabulary(segment for route in routes for segment in route.split("/"))
        self._agents = Vocabulary([*agents, *_KNOWN["user_agents"], *PROBE_AGENTS])
        self._routes, self._tenants = Bounded(MAX_ROUTES), Bounded(MAX_TENANTS)
        self.route = lru_cache(MAX_ROUTES)(self._route)

    def _route(self, raw: bytes) -> Route:
        path = _SCHEME_AND_HOST.sub("", raw.decode("latin-1"))
        if not path.startswith("/"):
            return Route(None, False)
        segments = list(map(self._segments, path.split("/")))
        if len(raw) == ROUTE_BYTES:
            segments[-1] = MASK
        return Route(self._routes("/".join(segments)), _PROBE_ROUTE.search(path) is not None)

    def agent(self, raw: bytes) -> str:
        return self._agents(raw.decode("latin-1"))

    def tenant(self, raw: bytes) -> str | None:
        """A value that looks like a credential, or like no name, gives a digest in its place."""
        name = _plain_name(raw)
        return self._tenants(name or f"sha256:{hashlib.sha256(raw).hexdigest()[:12]}")


def method(raw: bytes) -> str | None:
    text = raw.lstrip(b"\0").decode("latin-1")
    return text if text in _KNOWN["methods"] else MASK if text else None


@lru_cache(MAX_MODELS)
def model(raw: bytes) -> str | None:
    """Some servers confirm whatever name they are sent, so even theirs must look like a model's."""
    name = _plain_name(raw)
    return name and _LONG_WORD.sub(_unless_random, _RANDOM.sub(MASK, name))


def _unless_random(word: re.Match[str]) -> str:
    return MASK if 4 * len(_SWITCH.findall(word[0])) > len(word[0]) else word[0]


def _plain_name(raw: bytes) -> str | None:
    text = raw.decode("utf-8", "replace")
    return text if _NAME.fullmatch(text) and not _CREDENTIAL.search(text) else None
