"""The ClickHouse store: migrations, views and the client."""
