"""A container's health check, which imports nothing heavy: `python -m processor.probe`."""

import http.client
import os
import ssl
import sys

if __name__ == "__main__":
    port = int(os.environ.get("TARRY_LISTEN", "8080").rpartition(":")[2])
    connection = http.client.HTTPConnection("localhost", port, timeout=5)
    if "TARRY_TLS_CERT_FILE" in os.environ:  # The certificate is for another name, and nothing secret is sent.
        connection = http.client.HTTPSConnection("localhost", port, timeout=5, context=ssl._create_unverified_context())
    connection.request("GET", "/healthz")
    sys.exit(connection.getresponse().status != 200)
