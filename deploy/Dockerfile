# From the repository's root: docker build -f deploy/Dockerfile -t kvtier:0.2.0 .
FROM python:3.11-bookworm AS build
# For a gpu tier, add cuda12 or cuda13.
ARG EXTRAS=fleet,gateway
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY native native
COPY kvtier kvtier
COPY bench bench
RUN python -m venv /opt/kvtier \
    && /opt/kvtier/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm
RUN groupadd --gid 10001 kvtier \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/kvtier kvtier \
    && install -d -o 10001 -g 10001 -m 0700 /var/lib/kvtier \
    && install -d -o 10001 -g 10001 -m 0750 /run/kvtier
COPY --from=build /opt/kvtier /opt/kvtier
COPY deploy/kvtier.toml /etc/kvtier/kvtier.toml
ENV PATH=/opt/kvtier/bin:$PATH \
    KVTIER_CONFIG=/etc/kvtier/kvtier.toml \
    KVTIER_ADDRESS=unix:///run/kvtier/kvtier.sock
USER 10001:10001
VOLUME ["/var/lib/kvtier"]
HEALTHCHECK --timeout=15s --start-period=10m CMD ["kvtier-admin", "status", "--json"]
ENTRYPOINT ["kvtier"]
CMD ["serve"]
