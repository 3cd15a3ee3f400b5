"""What a stream's events say of it: that one of them will close it, that it is closed, or that it failed."""

from hoplens_collectors.packets.app.reading import name_code
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_schemas.jit import kernel


def _codes(words: bytes) -> tuple[int, ...]:
    return tuple(map(name_code, words.split()))


# Values of "type", "finish_reason", "error_type" and "code", in the APIs of OpenAI, Anthropic, vLLM and TGI.
_OPENING = _codes(b"message_start response.created")
_SUCCESS = name_code(b"response.completed")
_CLOSING = _codes(b"message_stop response.completed response.incomplete response.done response.failed")
_FAILING = _codes(b"error abort response.failed response.error")
_TOO_MANY = _codes(b"rate_limit_error rate_limit_exceeded overloaded RateLimitError 429")
_INVALID = _codes(b"invalid_request_error context_length_exceeded validation BadRequestError 400")
_TOO_MANY_REQUESTS, _BAD_REQUEST = 429, 400


@kernel
def note_word(exchange: Exchange, word: int) -> None:
    scan = exchange.scan
    scan.will_close |= word in _OPENING
    scan.erred |= word in _FAILING
    scan.succeeded |= word == _SUCCESS
    scan.closing |= word in _CLOSING
    if word in _TOO_MANY:
        exchange.error_status = _TOO_MANY_REQUESTS
    elif word in _INVALID and exchange.error_status == 0:
        exchange.error_status = _BAD_REQUEST


@kernel
def judge_event(exchange: Exchange, has_output: bool) -> None:
    """An error that output or a success follows was a tool's, or part of what the client sent."""
    scan = exchange.scan
    if scan.erred and not scan.succeeded:
        exchange.error_in_body = True
    elif (has_output or scan.succeeded) and exchange.error_in_body:
        exchange.error_in_body, exchange.error_status = False, 0
    if scan.closing:
        exchange.terminated = scan.closed = True
    scan.erred = scan.succeeded = scan.closing = False


@kernel
def lacks_closing(exchange: Exchange) -> bool:
    """Whether a stream that has ended, and was read whole, stopped short of what its format closes with."""
    scan = exchange.scan
    return scan.will_close and not (scan.closed or exchange.error_in_body or exchange.inferred)
