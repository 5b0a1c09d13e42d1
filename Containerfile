# podman build -t rbc:0.2.0 .
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN scripts/setup build \
 && cargo build --locked --release \
 && scripts/image-root target/release/rbc /image

# rbc, five small programs, their libraries and the public certificate authorities. There is no shell.
FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/rbc"]
