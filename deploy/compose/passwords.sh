#!/bin/sh
# Gives each account of the compose stack a password, once. `passwords.sh show` also prints them.
# Each is in a volume of its own, so that a container can read only those that it needs.
set -eu
folder=${PASSWORDS:-/passwords}

keep() {
  account=$1 given=$2 file=$folder/$1/password
  if [ -n "$given" ] || [ ! -s "$file" ]; then
    printf '%s\n' "${given:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}" >"$file.new"
    chmod 444 "$file.new"
    mv -f "$file.new" "$file"
  fi
  [ "$show" != show ] || printf '%s: %s\n' "$account" "$(cat "$file")"
}

show=${1:-}
keep hoplens "${CLICKHOUSE_PASSWORD:-}"
keep reader "${READER_PASSWORD:-}"
keep admin "${GRAFANA_PASSWORD:-}"
