"""`hoplens mcp`."""

import typer

from hoplens.cli import options


def mcp(db: options.Db = options.DEFAULT_DB, config: options.Config = None) -> None:
    """Serve the named queries, explain and advise to an AI assistant: read-only MCP over stdio."""
    from hoplens_schemas.site import load_site

    site = load_site(config)

    from hoplens.mcp_server import serve

    serve(db, site)


def register(app: typer.Typer) -> None:
    app.command()(mcp)
