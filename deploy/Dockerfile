# From the project's root:
#   docker build -f deploy/Dockerfile -t hoplens:0.1.0 .
#   docker build -f deploy/Dockerfile -t hoplens-host:0.1.0 --target host .
FROM python:3.12.11-slim-bookworm AS python
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM python AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /dist /source && cp /source/constraints.txt /dist

FROM python AS base
RUN useradd --uid 10001 --create-home --home-dir /var/lib/hoplens --shell /usr/sbin/nologin hoplens
ENV HOPLENS_SPOOL_DIR=/var/lib/hoplens/spool
WORKDIR /var/lib/hoplens
ENTRYPOINT ["hoplens"]

# For GPU nodes: `collect host` alone, without Numba, pandas, Faust or chDB.
FROM base AS host
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --constraint /dist/constraints.txt \
        confluent-kafka nvidia-ml-py prometheus-client pyarrow pydantic typer \
    && pip install --no-deps /dist/*.whl
# The NVIDIA container runtime then supplies NVML.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
USER 10001
CMD ["collect", "host"]

FROM base AS full
RUN apt-get update && apt-get install -y --no-install-recommends libpcap0.8 && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --constraint /dist/constraints.txt /dist/*.whl
ENV NUMBA_CACHE_DIR=/var/lib/hoplens/numba
USER 10001
CMD ["worker"]
