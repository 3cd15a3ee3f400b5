"""The operation of a route, as OpenTelemetry's GenAI conventions name it."""

import pyarrow as pa

# The first ending that fits counts.
_ENDINGS = {
    "chat": ("/chat/completions", "/chat", "/messages", "/responses"),
    "text_completion": ("/completions", "/completion", "/complete", "/generate", "/generate_stream"),
    "embeddings": ("/embeddings", "/embedding", "/embed", ":embedContent"),
    "generate_content": (":generateContent", ":streamGenerateContent"),
}


def operation_of(route: str | None) -> str:
    """Empty for any other route, and under TLS."""
    return next((name for name, endings in _ENDINGS.items() if (route or "").endswith(endings)), "")


def operations(routes: pa.ChunkedArray) -> pa.Array:
    coded = routes.combine_chunks().dictionary_encode("encode")
    return pa.array(map(operation_of, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)
