# The image for kubernetes.yaml. From the top of a clone: docker build --file deploy/Dockerfile --tag fumehood .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/fumehood-cli --root /built

FROM debian:bookworm-slim
# The proxy checks the servers that get a secret against these.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /built/bin/fumehood /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["fumehood"]
