# The lab's broker, network namespaces, capture filters, throwaway certificates and the unit files' checker.
apt-get install -y -qq --no-install-recommends default-jre-headless iproute2 libpcap0.8 maven openssl systemd util-linux
