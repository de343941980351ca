FROM python:3.11-slim-bookworm AS build
WORKDIR /source
RUN pip install --no-cache-dir 'uv>=0.9'
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY src src
RUN python -m venv --without-pip /opt/holdkeeper \
    && uv pip install --no-cache --compile-bytecode --python /opt/holdkeeper \
        --constraints requirements.lock --build-constraints requirements.lock .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/holdkeeper /opt/holdkeeper
RUN useradd --uid 10001 --create-home holdkeeper
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/holdkeeper
# Loopback, the default, cannot be scraped from outside the container.
ENV PATH=/opt/holdkeeper/bin:$PATH HOLDKEEPER_METRICS_ADDR=0.0.0.0:9464
EXPOSE 9464
ENTRYPOINT ["holdkeeper"]
CMD ["run"]
