# From the repository's root: docker build --file examples/kubernetes/Dockerfile --tag shardmux:0.3.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /built/bin/shardmux /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["shardmux"]
