# Two images: `zklb`, the default, with the three commands; and `zookeeper`, a node of an ensemble.
# The bases must be the same release of Debian.
ARG DEBIAN_IMAGE=debian:bookworm-slim
ARG RUST_IMAGE=rust:1.95-slim-bookworm

FROM ${DEBIAN_IMAGE} AS zookeeper
EXPOSE 2181
HEALTHCHECK --interval=2s --timeout=2s --start-period=60s CMD ["zookeeper", "--check"]
CMD ["zookeeper"]
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends zookeeper \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o zookeeper -g zookeeper /data
COPY docker/zookeeper /usr/local/bin/zookeeper
USER zookeeper

# The manifests with empty libraries. They change only when the dependencies do, and so the layer
# that is built from them stays cached.
FROM ${RUST_IMAGE} AS manifests
LABEL zklb.stage=manifests
WORKDIR /src
COPY . .
RUN find . -type f ! -name 'Cargo.*' ! -name lib.rs -delete \
 && find . -type d -empty -delete \
 && find . -name lib.rs -exec truncate --size 0 {} +

FROM ${RUST_IMAGE} AS build
LABEL zklb.stage=build
# `dev` builds several times sooner.
ARG CARGO_PROFILE=release
ENV CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
WORKDIR /src
COPY --from=manifests /src .
RUN cargo build --profile $CARGO_PROFILE --locked --package zklb --lib
COPY crates crates
# The sources may be older than the empty libraries, which cargo would then take to be up to date.
RUN find crates -name lib.rs -exec touch {} + \
 && cargo install --profile $CARGO_PROFILE --locked --offline --path crates/cli \
    --target-dir target --root /out

FROM ${DEBIAN_IMAGE} AS zklb
COPY docker/probe /usr/local/bin/probe
COPY --from=build /out/bin /usr/local/bin
USER 65532:65532
EXPOSE 18080 9090
HEALTHCHECK --interval=2s --timeout=2s CMD ["probe", "/healthz"]
CMD ["work-server", "--admin", "0.0.0.0:9090"]
