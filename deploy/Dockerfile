# One image for every service. From the top of the checkout:
#
#   docker build --file deploy/Dockerfile --tag skerry .

# Debian 12, Ubuntu 24.04 or anything later. Yours can bring its own mirrors and authorities.
ARG BASE_IMAGE=debian:trixie-slim

FROM ${BASE_IMAGE} AS system
# A node builds its guest with mmdebstrap when it first starts. curl is for health checks.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        btrfs-progs ca-certificates curl debian-archive-keyring e2fsprogs gpgv mmdebstrap mount \
        nftables python3 qemu-system-x86 xz-utils zstd \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv
ARG PIP_INDEX_URL
ENV PATH=/opt/tools/bin:$PATH UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /source
COPY pyproject.toml requirements.lock ./
RUN sed -n '/^uv==/,/[^\\]$/p' requirements.lock >uv.lock.txt \
    && python3 -m venv /opt/tools \
    && pip install --require-hashes --requirement uv.lock.txt \
    && python3 -m venv --without-pip /opt/skerry \
    && install="uv pip install --system-certs --constraints requirements.lock" \
    && install="$install ${PIP_INDEX_URL:+--default-index $PIP_INDEX_URL}" \
    && $install --python /opt/tools hatchling \
    && $install --python /opt/skerry --requirements pyproject.toml
COPY . .
RUN hatchling build --target wheel && uv pip install --python /opt/skerry --no-deps dist/*.whl

FROM system
COPY --from=build /opt/skerry /opt/skerry
ENV PATH=/opt/skerry/bin:$PATH
# The control side runs as this user. A node's containers are told to start as root.
USER 65532:65532
ENTRYPOINT ["skerry"]
