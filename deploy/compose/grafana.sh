#!/bin/sh
# Runs the image's entry point with the stack's passwords.
set -eu
folder=${PASSWORDS:-/passwords}
GF_SECURITY_ADMIN_PASSWORD=$(cat "$folder/admin/password")
READER_PASSWORD=$(cat "$folder/reader/password")
export GF_SECURITY_ADMIN_PASSWORD READER_PASSWORD

# Grafana takes the admin's password only when it makes its database. An older one is told of each new
# password once, so that a change that the admin makes in Grafana lasts.
applied=$GF_PATHS_DATA/hoplens-password.sha256
digest=$(sha256sum <"$folder/admin/password")
if [ -e "$GF_PATHS_DATA/grafana.db" ] && [ "$(cat "$applied" 2>/dev/null)" != "$digest" ]; then
  grafana cli --homepath "$GF_PATHS_HOME" --config "$GF_PATHS_CONFIG" \
    admin reset-admin-password --password-from-stdin <"$folder/admin/password"
fi
printf '%s\n' "$digest" >"$applied"
exec "$@"
