"""`hoplens mcp`, as the SDK's own client sees it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from mcp import Client, StdioServerParameters

from hoplens.mcp_server import build_server, serve
from hoplens.mcp_server.bounds import MAX_BYTES, MAX_ROWS, as_json, bounded
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from hoplens_sql.library import all_queries
from hoplens_sql.store import Store

SERVE = ["-m", "hoplens", "mcp"]


def talk(server, conversation):
    async def run():
        async with Client(server) as client:
            return await conversation(client)

    # In a thread, since the browser tests' driver may have left a loop running in this one.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(anyio.run, run).result()


def call(db, name, arguments):
    return talk(build_server(str(db), Site()), lambda client: client.call_tool(name, arguments))


def test_client_calls_every_tool_over_stdio_and_the_database_is_free_in_between(demo_db):
    async def conversation(client):
        tools = (await client.list_tools()).tools
        results = {tool.name: await client.call_tool(tool.name, {}) for tool in tools}
        with Store(demo_db):
            busy = await client.call_tool("explain", {})
        incident = next(
            r for r in results["recent_incidents"].structured_content["rows"] if r["cause"] == "incast"
        )
        return tools, results, busy, await client.call_tool("explain", {"id": incident["incident"]})

    options = ["--db", str(demo_db), "--config", str(demo_db / "simulated-site.toml")]
    server = StdioServerParameters(command=sys.executable, args=[*SERVE, *options])
    tools, results, busy, story = talk(server, conversation)
    assert [tool.name for tool in tools] == [*all_queries(), "explain", "advise", "capacity"]
    for tool in tools:
        result = results[tool.name]
        assert tool.annotations.read_only_hint
        assert all(one["type"] and one["description"] for one in tool.input_schema["properties"].values())
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        assert any(result.structured_content.get(key) for key in ("rows", "lines", "advice", "note"))
    assert "objectives" in {piece["topic"] for piece in results["advise"].structured_content["advice"]}
    assert busy.is_error
    assert "another process has this database open" in busy.content[0].text
    assert "cause incast" in story.structured_content["lines"][0]


def test_standard_output_holds_only_the_protocol(demo_db):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    messages = (
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "explain"}},
    )
    command = [sys.executable, *SERVE, "--db", demo_db]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        replies = []
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
            replies += [json.loads(server.stdout.readline())] if "id" in message else []
        rest = server.communicate()[0]
    assert (server.returncode, rest) == (0, "")
    assert "cause slow_replica" in replies[1]["result"]["content"][0]["text"]


def test_folder_without_a_database_is_refused_at_the_start(tmp_path):
    with pytest.raises(InputError, match="no database here"):
        serve(str(tmp_path / "none"), Site())
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("sql", {"query": "SELECT 1"}, "no tool is called 'sql'"),
        ("hop_breakdown", {"sql": "SELECT 1"}, "sql: Extra inputs are not permitted"),
        ("hop_breakdown", {"since": "now() - 1"}, "since: expected a time"),
        ("slow_request", {"top": "1; SELECT 1"}, "top: Input should be a valid integer"),
        ("slow_request", {"id": "1 OR 1"}, "id: expected a whole number"),
        ("explain", {"id": 7}, "no incident or request has the id 7"),
        ("capacity", {"model": "nope"}, "no requests to 'nope'"),
        ("advise", {"range": "yesterday"}, "range: expected FROM..TO"),
        ("advise", {"before": "2026-01-01..2026-01-02"}, "give before and after together"),
    ],
)
def test_bad_call_is_a_tool_error_with_its_cause(demo_db, name, arguments, message):
    result = call(demo_db, name, arguments)
    assert result.is_error
    assert message in result.content[0].text


def test_name_like_sql_is_only_a_name(demo_db):
    answer = call(demo_db, "slow_request", {"service": "x' OR 1 = 1 --", "node": None}).structured_content
    assert answer["rows"] == []
    assert 'no requests of the service "x\' OR 1 = 1 --"' in answer["note"]


def test_long_answer_is_cut_and_its_ids_can_be_asked_for(demo_db):
    result = call(demo_db, "slow_request", {"top": 100_000})
    answer = result.structured_content
    assert len(result.content[0].text.encode()) <= MAX_BYTES
    assert answer["truncated"]
    assert f"only the first {len(answer['rows'])} rows" in answer["note"]
    wanted = answer["rows"][-1]["request"]
    assert isinstance(wanted, str)
    assert [
        row["request"] for row in call(demo_db, "slow_request", {"id": wanted}).structured_content["rows"]
    ] == [wanted]


def test_results_are_bounded_in_rows_and_in_cells():
    assert bounded("rows", range(MAX_ROWS)) == {"rows": list(range(MAX_ROWS)), "truncated": False}
    assert len(bounded("rows", range(MAX_ROWS + 1))["rows"]) == MAX_ROWS
    wide = bounded("rows", [{"name": "é" * 1500, "nodes": list(range(60)), "ms": float("nan")}] * 100)
    assert MAX_BYTES - 3000 < len(as_json(wide).encode()) <= MAX_BYTES
    name, nodes, ms = wide["rows"][0].values()
    assert (name[1000:], nodes[50:], ms) == ("[cut: 500 more]", ["[cut: 10 more]"], None)
