# The peers that the packet collector is checked against, and the servers whose traffic it reads.
apt-get install -y -qq --no-install-recommends git make iproute2 nftables nginx-light redis-server tcpdump tcptrace tshark
