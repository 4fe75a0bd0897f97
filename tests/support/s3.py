"""A real S3-compatible server on loopback: SeaweedFS, which conda-forge has."""

import subprocess
from contextlib import contextmanager, suppress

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
    options |= {"master.telemetry": "false", "s3.port.iceberg": 0, "volume.minFreeSpace": "0"}
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError):
            request(ports["s3.port"], "PUT", "/tarry")
            return request(ports["s3.port"], "PUT", "/tarry/ready", b"1").status == 200

    with (folder / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process:
        try:
            eventually(ready, 120)
            endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_ALLOW_HTTP": "true"}
            yield endpoint | {"AWS_SKIP_SIGNATURE": "true", "AWS_REGION": "us-east-1"}
        finally:
            process.kill()
