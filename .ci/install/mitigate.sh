# The real targets that `hoplens mitigate` is tested against. The tests start them on loopback.
apt-get install -y -qq --no-install-recommends haproxy iproute2 openssl prometheus-alertmanager slurm-client slurmctld

kubernetes=${XDG_CACHE_HOME:-$HOME/.cache}/hoplens/kubernetes
[ -x "$kubernetes/bin/kube-apiserver" ] || micromamba create -y -q -p "$kubernetes" -c conda-forge etcd kubernetes-server
# Last, so that the libraries' own programs in there hide none of Debian's.
export PATH=$PATH:$kubernetes/bin
