# Any image with Rust 1.95, a C compiler, a static libc and CA roots will do.
ARG BUILDER=docker.io/library/rust:1.95-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
# Linked statically, so that the image needs no libraries. Naming the target keeps the flag from build scripts.
ENV RUSTFLAGS="-C target-feature=+crt-static" CARGO_BUILD_TARGET=host-tuple

# The dependencies alone, in a layer that only a change to them rebuilds. Our empty crates are cleaned away, or Cargo
# would take them for newer than the sources. `cargo clean` does not read the target from the environment.
COPY Cargo.toml Cargo.lock ./
COPY src/engine/Cargo.toml src/engine/
RUN mkdir -p benches/fleet benches/schedule \
 && echo 'fn main() {}' | tee build.rs src/main.rs benches/fleet/main.rs benches/provision.rs benches/schedule/main.rs \
 && touch src/lib.rs src/engine/lib.rs \
 && cargo build --release --locked \
 && cargo clean --release --locked --workspace --target host-tuple

COPY . .
RUN cargo build --release --locked \
 && install -D target/*/release/machinist /image/usr/local/bin/machinist \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt

FROM scratch
COPY --from=build /image/ /
# Otherwise each thread that has ever planned keeps a heap as large as its largest plan.
ENV MALLOC_ARENA_MAX=1
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/machinist"]
