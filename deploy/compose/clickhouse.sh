#!/bin/sh
# Runs the image's entry point with the stack's passwords. ClickHouse reads them anew at every start.
set -eu
folder=${PASSWORDS:-/passwords}
CLICKHOUSE_PASSWORD=$(cat "$folder/hoplens/password")
READER_PASSWORD=$(cat "$folder/reader/password")
export CLICKHOUSE_PASSWORD READER_PASSWORD
exec "$@"
