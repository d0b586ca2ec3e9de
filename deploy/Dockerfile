# make dist && docker build -f deploy/Dockerfile -t warmpool dist
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE

ENV WARMPOOL_CONFIG=/etc/warmpool/warmpool.yaml \
    WARMPOOL_STATE_DIR=/var/lib/warmpool \
    WARMPOOL_CACHE_DIR=/var/cache/warmpool

# The guest kernel is fetched here, so that a container needs no package mirror.
RUN --mount=type=bind,target=/dist \
    apt-get update \
    && apt-get install -y --no-install-recommends /dist/warmpool_*_amd64.deb runc tini \
    && warmpool setup --driver qemu-emulated \
    && mkdir /usr/lib/warmpool && cp -a /var/cache/warmpool/kernel /usr/lib/warmpool/ \
    && rm -rf /var/lib/apt/lists/*
# For a cache volume whose kernel is missing or damaged.
ENV WARMPOOL_SPARE_KERNEL=/usr/lib/warmpool/kernel

VOLUME /var/lib/warmpool
EXPOSE 7420
# Machines end with the container, so leases end first, with their outputs and receipts.
STOPSIGNAL SIGINT
ENTRYPOINT ["tini", "--", "warmpool"]
CMD ["serve"]
