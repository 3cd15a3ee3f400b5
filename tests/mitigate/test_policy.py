import re

import pytest

from hoplens.mitigate import policy
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.load import load_toml
from tests.support.cli import hoplens
from tests.support.incidents import SECRET
from tests.support.needs import ROOT

CORDON = '[cordon.a]\nurl = "http://127.0.0.1:1"\ncauses = ["xid"]\n'
COMMAND = '[command.a]\ncauses = ["xid"]\nundo = ["/bin/true"]\n'
MANUAL = ROOT / "docs/mitigation.md"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rule"),
        ("dryrun = false\n" + CORDON, "dryrun: unknown key; did you mean dry_run?"),
        (CORDON + "dry_run = false", "cordon.a.dry_run: unknown key"),
        (CORDON + "[guards]\nmax_share_out = 25", "guards.max_share_out: expected less than or equal to 1"),
        (CORDON + "[guards]\ncooldown = 5", "guards.cooldown: unknown key; did you mean cooldown_s?"),
        (CORDON + '[nodes]\na = "gpu[1-2]"', "nodes.a: expected the name of one node"),
        (CORDON + 'scopes = ["monitoring"]', "cordon.a: scopes: only an incident of scope cluster"),
        (CORDON + 'token_file = "/no/such/file"', "cordon.a.token_file: /no/such/file: No such file"),
        (CORDON + 'ca_file = "/bin/true"', "cordon.a.ca_file: /bin/true holds no certificate"),
        (CORDON.replace("xid", "XID"), "cordon.a.causes: unknown value 'XID'; did you mean xid?"),
        (CORDON.replace('"xid"', ""), "cordon.a: causes: a rule that takes a node out must list them"),
        (CORDON.replace("http://", ""), "cordon.a.url: expected an http or https URL"),
        (CORDON.replace(".a]", "]"), "cordon: expected a table for each rule"),
        ('[cordon.a]\ncauses = ["xid"]', "cordon.a.url: this key is required"),
        ('[drain.a]\ncauses = ["xid"]', "drain.a.scontrol: this key is required"),
        (COMMAND + 'run = "/bin/echo {node}"', "command.a.run: '/bin/echo {node}' is not a program"),
        (COMMAND + 'run = ["echo"]', "command.a.run: expected a list of a program's absolute path"),
        (COMMAND + 'run = ["/bin/echo", "{summary}"]', "command.a.run: unknown placeholder {summary}"),
        ('[command.a]\ncauses = ["xid"]\nrun = ["/bin/true"]', "command.a: undo: this key is required"),
    ],
)
def test_a_wrong_policy_names_the_key(tmp_path, text, message):
    (path := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(f"{path}: {message}")):
        load_toml(policy.Policy, path)


def test_a_missing_secret_stops_start_up(tmp_path):
    (path := tmp_path / "p.toml").write_text('[webhook.a]\nurl = "http://127.0.0.1:1"\nsecret_env = "NONE"')
    done = hoplens("mitigate", "--policy", path)
    assert done.returncode == 2
    assert done.stderr.startswith(f"hoplens: {path}: webhook.a.secret_env: set NONE or NONE_FILE")


def test_the_manuals_policy_passes_the_check(tmp_path):
    text = re.search(r"(?s)```toml\n(.*?)```", MANUAL.read_text())[1]
    text = re.sub(r"(?m)^ca_file = .*|^token_file = .*", "", text)
    (path := tmp_path / "p.toml").write_text(re.sub(r'"/usr/[\w/-]+"', '"/bin/true"', text))
    done = hoplens("mitigate", "--policy", path, "--check", env={"HOPLENS_WEBHOOK_SECRET": SECRET})
    assert "is a dry run" in done.stdout, done.stderr
    assert re.findall(r"(\w+)\.[\w-]+", done.stdout) == [
        "alertmanager",
        "webhook",
        "haproxy",
        "cordon",
        "drain",
        "command",
    ]
