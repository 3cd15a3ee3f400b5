# The peers that the packet collector is checked against, and the tools that edit captures.
apt-get install -y -qq --no-install-recommends git make tcptrace tshark wireshark-common
