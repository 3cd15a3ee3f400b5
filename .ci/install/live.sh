# The lab's broker, network namespaces, capture filters, throwaway certificates and the unit files' checker.
apt-get install -y -qq --no-install-recommends \
  curl iproute2 libpcap0.8 maven openssl systemd util-linux

# Debian's docker-compose is version 1, which reads an older format.
compose=${XDG_CACHE_HOME:-$HOME/.cache}/hoplens/compose
[ -x "$compose/bin/docker-compose" ] || micromamba create -y -q -p "$compose" -c conda-forge docker-compose
export PATH=$compose/bin:$PATH
