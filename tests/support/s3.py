"""A real S3-compatible server on loopback: SeaweedFS, which conda-forge has."""

import os
import subprocess
from contextlib import contextmanager, suppress

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.processes import eventually, free_port, need, request


@contextmanager
def s3_server(folder):
    """Gives the environment that reaches it. It has the bucket `tarry`."""
    need("weed")
    folder.mkdir()
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.volumeSizeLimitMB": 64, **ports}
    options |= {"master.telemetry": "false", "s3.port.iceberg": 0, "volume.minFreeSpace": "0", "volume.max": 50}
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]

    access = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_REGION": "us-east-1"}
    access |= {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "open-sesame"}
    start = {"cwd": folder, "env": os.environ | access}

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError, BaseError):
            request(ports["filer.port"], "POST", "/buckets/tarry/")
            return S3Store("tarry", config=access, client_options={"allow_http": True}).put("ready", b"1")

    with (folder / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log, **start) as process:
        try:
            eventually(ready)
            yield access | {"AWS_ALLOW_HTTP": "true"}
        finally:
            process.kill()
