"""A webhook, signed as the Standard Webhooks specification says."""

import base64
import hmac
import json
import time

from hoplens.mitigate import policy
from hoplens.mitigate.targets.base import Job, Target
from hoplens.mitigate.targets.request import request
from hoplens_schemas.errors import InputError
from hoplens_schemas.secrets import secret

_BASE64 = "whsec_"
_LEAST_KEY_BYTES = 16


class Webhook(Target):
    def __init__(self, rule: policy.Webhook) -> None:
        self._rule = rule
        try:
            text = (secret(rule.secret_env) or "").strip()
            self._key = base64.b64decode(text[len(_BASE64) :]) if text.startswith(_BASE64) else text.encode()
        except InputError as error:
            raise InputError(f"secret_env: {error}") from error
        except ValueError:
            raise InputError(f"secret_env: expected base64 after {_BASE64} in {rule.secret_env}") from None
        if len(self._key) < _LEAST_KEY_BYTES:
            raise InputError(
                f"secret_env: set {rule.secret_env} or {rule.secret_env}_FILE "
                f"to a secret of at least {_LEAST_KEY_BYTES} bytes"
            )

    def apply(self, job: Job) -> str:
        return self._post(job, "opened")

    def undo(self, job: Job) -> str:
        return self._post(job, "resolved")

    def _post(self, job: Job, event: str) -> str:
        data = job.incident.model_dump(mode="json")
        body = json.dumps({"type": f"incident.{event}", "timestamp": data["time"], "data": data}).encode()
        # Every retry has the same id, so that the receiver can drop repeats.
        message_id, now = f"msg_{job.action.id}_{event}", str(int(time.time()))
        signature = hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256")
        headers = {
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        request(self._rule, self._rule.timeout_s, "POST", body=body, headers=headers)
        return f"posted incident.{event}"
