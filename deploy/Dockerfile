# Build from the repository's root: docker build -f deploy/Dockerfile --target allocator .
FROM python:3.12.11-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# A new volume mounted here gets this folder's owner, so the unprivileged user can write to it.
RUN install -d -o 65534 -g 65534 /var/lib/promalloc

FROM base AS exporter
COPY exporter /src/exporter
RUN pip install /src/exporter
USER 65534:65534
ENTRYPOINT ["promalloc-exporter"]

FROM base AS allocator
COPY . /src
RUN pip install '/src[postgres]'
USER 65534:65534
ENTRYPOINT ["promalloc"]
