"""The other ends of a webhook and of the event stream."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson
from standardwebhooks import Webhook

SECRET = "whsec_dGFycnktdGVzdHMtc2lnbi13aXRoLXRoaXM="


class Receiver(ThreadingHTTPServer):
    """Checks each signature with the scheme's own library. `attempts` has every ID, status and batch."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.attempts = 200, []
        self.sink = {"type": "webhook", "url": f"http://127.0.0.1:{self.server_port}/hidden-path", "secret": SECRET}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def rows(self, stream):
        batches = {name: batch for name, status, batch in self.attempts if status == 200}
        return [row for batch in batches.values() if batch["type"] == stream for row in batch["data"]]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        batch = Webhook(SECRET).verify(self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers))
        self.server.attempts.append((self.headers["webhook-id"], status := self.server.status, batch))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_): ...


class EventReader:
    def __init__(self, daemon, query="", last=None):
        self._connection = http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=30)
        self._connection.request("GET", f"/v1/stream?{query}", headers={"Last-Event-ID": last} if last else {})
        self._response, self.last = self._connection.getresponse(), last
        assert self.read()[0] == "ready"

    def read(self):
        fields = dict(line.decode().rstrip("\n").split(": ", 1) for line in iter(self._response.readline, b"\n"))
        self.last = fields["id"]
        return fields["event"], orjson.loads(fields["data"])

    def until(self, condition):
        rows = [self.read()[1]]
        while not condition(rows[-1]):
            rows.append(self.read()[1])
        return rows
