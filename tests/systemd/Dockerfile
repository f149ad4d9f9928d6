# A host for scripts/test-systemd and scripts/test-packages.
ARG DEBIAN_IMAGE=debian:bookworm-slim
FROM ${DEBIAN_IMAGE}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    systemd zookeeper redis-server python3 python3-venv openssl procps curl iproute2 \
 && rm -rf /var/lib/apt/lists/*
# It boots only the journal, and nothing that would set up the kernel, which is the machine's.
RUN rm -rf /lib/systemd/system/*.wants /etc/systemd/system/*.wants /etc/init.d/* \
 && systemctl add-wants multi-user.target systemd-journald.service
ENV container=docker
CMD ["sh", "-c", "mount -t cgroup2 cgroup2 /sys/fs/cgroup && exec /lib/systemd/systemd --unit=multi-user.target"]
