# Helm renders the chart, which the tests then give to a real API server.
helm=${XDG_CACHE_HOME:-$HOME/.cache}/hoplens/helm
[ -x "$helm/bin/helm" ] || micromamba create -y -q -p "$helm" -c conda-forge kubernetes-helm
export PATH=$PATH:$helm/bin
