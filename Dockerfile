FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /app && /app/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /app /app
# The kernels are compiled for any processor of the architecture, since the image may run on another machine.
ENV PATH=/app/bin:$PATH NUMBA_CACHE_DIR=/app/kernels NUMBA_CPU_NAME=generic
ENV TARRY_STATE=/data/state TARRY_LISTEN=0.0.0.0:8080 TARRY_LOG_FORMAT=json
RUN python -m processor.precompile && chmod -R a+rX /app/kernels && install -d -o 10001 -g 10001 /data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=15s --start-period=60s CMD ["python", "-m", "processor.probe"]
ENTRYPOINT ["tarry"]
CMD ["run"]
