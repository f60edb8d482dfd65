# From the top of the checkout: docker build -f deploy/Dockerfile --target gpu -t headrace:gpu .
#
#   gpu    vLLM. Its wheels bring CUDA, so the host needs only a driver and NVIDIA's container toolkit
#   cpu    the portable engine
#   front  no engine, for `serve --replicas 0`

FROM python:3.11-slim-bookworm AS base
# An engine's orphans need a first process that reaps them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/headrace headrace
ENV PATH=/opt/headrace/bin:$PATH \
    HOME=/var/lib/headrace \
    XDG_STATE_HOME=/var/lib/headrace/state \
    HF_HOME=/var/lib/headrace/models
WORKDIR /var/lib/headrace
EXPOSE 8000
ENTRYPOINT ["tini", "--", "headrace"]

FROM base AS source
RUN pip install --no-cache-dir "uv>=0.9"
COPY . /source

FROM source AS front-environment
RUN /source/deploy/install front /opt/headrace

FROM source AS cpu-environment
RUN /source/deploy/install cpu /opt/headrace

FROM source AS gpu-environment
RUN /source/deploy/install gpu /opt/headrace

FROM base AS front
COPY --from=front-environment /opt/headrace /opt/headrace
USER 10001
CMD ["serve", "--help"]

FROM base AS cpu
COPY --from=cpu-environment /opt/headrace /opt/headrace
USER 10001
CMD ["serve", "--host", "0.0.0.0"]

FROM base AS gpu
# Triton builds its kernels' launchers when they are first used.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY --from=gpu-environment /opt/headrace /opt/headrace
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
CMD ["serve", "--host", "0.0.0.0"]
