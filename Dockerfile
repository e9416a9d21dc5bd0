# The daemon and the coordinator. Models run in a generation server, so there is no torch here.
FROM python:3.12-slim AS build

WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY worker worker
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt '.[coordinator]'

FROM python:3.12-slim

COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache worker \
    && install --directory --owner worker --group worker /cache \
    && install --directory --owner worker --group worker --mode 700 /data

# Downloads and the coordinator's store go to volumes, so the rest can be read-only.
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    COORDINATOR_DATA_DIR=/data
VOLUME /cache /data

# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
ENTRYPOINT ["python", "-m", "worker"]
