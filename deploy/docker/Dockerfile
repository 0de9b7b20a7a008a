# tailrace alone, to attach to a vLLM in another container. From the root of the checkout:
#   docker build -f deploy/docker/Dockerfile -t tailrace:0.3.0 .
# For TAILRACE_RECOVER, it also writes the plugin into a folder that vLLM's container has on its PYTHONPATH:
#   mkdir plugin && docker run --rm --user "$(id -u)" -v "$PWD/plugin:/plugin" tailrace:0.3.0 plugin /plugin
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md requirements.lock ./
COPY proxy proxy
RUN python -m venv /opt/tailrace \
    && /opt/tailrace/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim
COPY --from=build /opt/tailrace /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH
ENV TAILRACE_LISTEN=:8080
ENV TAILRACE_ADMIN_LISTEN=:8081
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8080 8081
# No shell, which would keep SIGTERM from starting the drain. The keeper reaps orphans, so it needs no init.
ENTRYPOINT ["tailrace"]
