# The tools that host telemetry is checked against, and a compiler for the test library that stands in for NVML.
apt-get install -y -qq --no-install-recommends ethtool fio gcc iproute2 libc6-dev mount openssl prometheus prometheus-node-exporter sysstat
