"""An S3 server on loopback, and a proxy in front of it that can misbehave."""

import http.client
import itertools
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.waiting import until

# A server of your own on loopback, such as MinIO, that takes the key and secret in loopback.py.
GIVEN = os.environ.get("TUNE_POLICIES_TEST_S3")

_REFUSALS = {"503": (503, "SlowDown"), "expired": (400, "ExpiredToken"), "cut off": (403, "Gone")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def server():
    if GIVEN:
        yield GIVEN
        return
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as moto:
        try:
            until(lambda: listens(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            moto.terminate()


class Bucket:
    def __init__(self, client, name):
        self.client, self.name, self.uri = client, name, f"s3://{name}"

    @property
    def storage_path(self):
        """As Ray's users write it."""
        endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        return f"{self.uri}/runs?endpoint_override={endpoint}&scheme=http"

    def listing(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [found["Key"] for page in pages for found in page.get("Contents", ())]

    def generations(self, prefix=""):
        found = (re.search(r"policies/runs/[^/]+/[^/]+/", key) for key in self.listing(prefix))
        return {match[0] for match in found if match}

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()


class Proxy(ThreadingHTTPServer):
    """Passes requests on untouched, so that signatures hold, until `fault` is set."""

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = None
        self.faulted = threading.Event()
        self.healed = threading.Event()
        self.requests = []
        self.refuses = lambda method, headers: None  # May give the code of an error.
        self.lapsed = ()  # The access keys that the fault "expired" refuses.
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def cut_off(self, after, takes_effect):
        """Refuse all but the next `after` requests. The first refused may still be carried out."""
        self.faulted.clear()
        self.left, self.takes_effect = itertools.count(after, -1), takes_effect
        self.fault = "cut off"

    def heal(self):
        self.fault = None
        self.healed.set()

    def handle_error(self, request, address):
        """A client that hangs up is expected here."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def relay(self):
        proxy, fault = self.server, self.server.fault
        body = self.read_body()
        proxy.requests.append((self.command, self.path, self.headers))
        self.headers.path = self.path
        if code := proxy.refuses(self.command, self.headers):
            self.answer(
                403 if code == "AccessDenied" else 400,
                [],
                f"<Error><Code>{code}</Code></Error>".encode(),
            )
            return
        if fault == "half a delete" and not self.path.endswith("?delete"):
            fault = None
        key = re.search(r"Credential=([^/]*)", self.headers["Authorization"])[1]
        if fault == "expired" and key not in proxy.lapsed:
            fault = None
        if fault == "cut off" and (left := next(proxy.left)) >= 0:
            if left > 0:
                fault = None
            elif proxy.takes_effect:
                self.forward(body)
        if fault:
            proxy.faulted.set()
        if fault == "hang":
            proxy.healed.wait(120)
        elif fault == "gone":
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
            return
        elif fault in _REFUSALS:
            status, code = _REFUSALS[fault]
            self.answer(status, [], f"<Error><Code>{code}</Code></Error>".encode())
            return
        elif fault == "half a delete":
            self.delete_half(body)
            return
        self.answer(*self.forward(body))

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, size = b"", None
        while size != 0:  # As pyarrow sends it. The chunks are passed on as they are.
            size = int((line := self.rfile.readline()).split(b";")[0], 16)
            body += line + self.rfile.read(size + 2)
        return body

    def forward(self, body):
        upstream = http.client.HTTPConnection(self.server.upstream)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        upstream.request(self.command, self.path, body, headers)
        with closing(upstream):
            reply = upstream.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay

    def delete_half(self, body):
        import boto3

        keys = [key.decode() for key in re.findall(rb"<Key>(.*?)</Key>", body)]
        client = boto3.Session().client("s3", endpoint_url=f"http://{self.server.upstream}")
        for key in keys[1::2]:
            client.delete_object(Bucket=self.path[1:].partition("?")[0], Key=key)
        errors = "".join(
            f"<Error><Key>{k}</Key><Code>InternalError</Code></Error>" for k in keys[::2]
        )
        self.answer(200, [], f"<DeleteResult>{errors}</DeleteResult>".encode())

    def answer(self, status, headers, body):
        self.send_response_only(status)
        own = ("connection", "transfer-encoding", *(["content-length"] * (self.command != "HEAD")))
        for name, value in headers:
            if name.lower() not in own:
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")
