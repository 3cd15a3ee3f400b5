# The tests install the chart on a real API server, as the guide does.
helm=${XDG_CACHE_HOME:-$HOME/.cache}/hoplens/helm
[ -x "$helm/bin/helm" ] || micromamba create -y -q -p "$helm" -c conda-forge kubernetes-client kubernetes-helm
export PATH=$PATH:$helm/bin
