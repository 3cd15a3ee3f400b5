import socket

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.incidents import RESOLVED, SECRET, Bench


@pytest.fixture
def hook(database, receiver):
    rule = {"url": f"{receiver.url}/hook/private?x=1", "secret_env": "HOOK_SECRET"}
    return lambda **changes: Bench(database, webhook={"ops": rule | changes})


def test_the_reference_library_accepts_the_signature(hook, receiver):
    hook().send(confidence=0.1, scope="monitoring").send(**RESOLVED)
    assert receiver.events == [("incident.opened", 1), ("incident.resolved", 1)]
    for path, headers, body in receiver.requests:
        assert path == "/hook/private?x=1"
        assert Webhook(SECRET).verify(body, headers)["data"]["node"] == "gpu-1"
        with pytest.raises(WebhookVerificationError):
            Webhook(SECRET).verify(body.replace(b"gpu-1", b"gpu-2"), headers)


def test_retries_carry_the_same_id(hook, receiver):
    receiver.statuses = [503, 429]
    run = hook().send().after(3).after(5).after(100).send(**RESOLVED)
    first, *retries, last = (headers["webhook-id"] for _, headers, _ in receiver.requests)
    assert retries == [first, first]
    assert last != first
    assert not any("private" in row["detail"] for row in run.rows())


@pytest.mark.parametrize("status", [307, 401])
def test_a_redirect_or_refusal_is_final(hook, receiver, status):
    receiver.statuses = [status]
    run = hook().send().after(100)
    assert (len(receiver.requests), run.states()) == (1, ["started", "failed"])
    assert f"answered {status}" in run.rows()[-1]["detail"]


def test_no_answer_leaves_it_uncertain_and_no_connection_leaves_it_failed(hook, receiver):
    receiver.statuses = [None]
    assert hook(timeout_s=1, attempts=1).send().states() == ["started", "uncertain"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = hook(url=f"http://127.0.0.1:{closed.getsockname()[1]}", attempts=1).send()
    assert run.states() == ["started", "failed"]


def test_an_interrupted_post_is_not_repeated(hook, receiver):
    run = hook().put().die_in("webhook.ops", "apply", got_through=True).after(1).after(100)
    run.put(**RESOLVED).die_in("webhook.ops", "undo", got_through=True).after(100).after(100)
    assert receiver.events == [("incident.opened", 1), ("incident.resolved", 1)]
    assert list(run.mitigator.problems()) == []
