# etcd, kube-apiserver, kubectl and MinIO for compose.yaml: those in docker/offline/rig, or else conda-forge's.
ARG BASE_IMAGE=python:3.11-slim

# Up to the first RUN this is as in coordinator.Dockerfile, so that both builds share those layers.
# hadolint ignore=DL3006
FROM ${BASE_IMAGE} AS build
ARG PIP_INDEX_URL
WORKDIR /src
COPY docker/offline/wheels /wheels
COPY pyproject.toml README.md requirements.lock ./
COPY coordinator coordinator
RUN if ls /wheels/*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels; fi \
    && python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint requirements.lock .
COPY docker/offline/rig /opt/rig/bin
RUN if ls /wheels/*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels; fi \
    && /opt/venv/bin/pip install --no-cache-dir --constraint requirements.lock ".[rig]" \
    && if [ ! -e /opt/rig/bin/etcd ]; then /opt/venv/bin/python -m coordinator.rig.binaries /opt/rig; fi

# hadolint ignore=DL3006
FROM ${BASE_IMAGE}
COPY --from=build /opt/rig /opt/rig
COPY --from=build /opt/venv /opt/venv
# A new volume takes its owner from the directory that it covers.
RUN useradd --no-log-init --create-home --uid 10001 rig \
    && install -d -o 10001 /credentials /data
ENV PATH=/opt/venv/bin:/opt/rig/bin:$PATH \
    COORDINATOR_RIG_BIN=/opt/rig/bin
USER 10001
ENTRYPOINT ["python", "-m", "coordinator.rig.container"]
