# One image for Ray's head and workers, and for the MLflow server. From the repository's root:
#   docker build -f cluster/Dockerfile -t REGISTRY/yoloformer:0.1.0 .
# PyTorch's wheels bring the CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# g++ is for torch.compile, wget for KubeRay's probes, and rsync for the VM launcher.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget rsync \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /opt/yoloformer
COPY pyproject.toml README.md LICENSE ./
COPY yoloformer yoloformer
COPY pipelines pipelines
COPY tune tune
COPY cluster cluster
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[cluster]" "ray==2.61.0"

ENV RAY_USAGE_STATS_ENABLED=0
USER 1000
WORKDIR /home/ray
