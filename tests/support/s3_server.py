"""A MinIO server on loopback, and a proxy in front of it that adds latency, records requests and injects faults."""

import os
import re
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
LOOPBACK = "127.0.0.1"
_START_TIMEOUT_SECONDS = 30


def find_minio():
    return shutil.which("minio")


def make_client_environment(endpoint):
    """Return the variables that confine every S3 client to `endpoint`, with dummy credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "no_proxy": LOOPBACK,
    }


def configure_clients(patch, endpoint):
    """Replace the user's AWS and fsspec variables with `make_client_environment(endpoint)`."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    for name, value in make_client_environment(endpoint).items():
        patch.setenv(name, value)


@dataclass(frozen=True)
class Server:
    port: int
    process_id: int

    def connect(self):
        """Return an s3fs file system that bypasses the proxy, for uploads."""
        import s3fs

        endpoint = f"http://{LOOPBACK}:{self.port}"
        return s3fs.S3FileSystem(key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=endpoint, use_listings_cache=False)


@contextmanager
def run_server(directory):
    """Run MinIO on a free loopback port, without its console, update check or telemetry."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    environment = {
        "HOME": str(directory),
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_SCANNER_SPEED": "slowest",
        "GOGC": "400",  # the server shares the cores of a benchmark
        "MINIO_API_ODIRECT": "off",  # use the page cache, as local files do
    }
    command = [find_minio(), "server", "--quiet", "--address", f"{LOOPBACK}:{port}", str(directory / "data")]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            _wait_until_ready(process, port)
            yield Server(port, process.pid)
        finally:
            process.kill()


def _wait_until_ready(process, port):
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=5) as connection:
            connection.sendall(b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
            if b" 200 " in connection.recv(64):
                return
        time.sleep(0.05)
    raise RuntimeError(f"MinIO did not start; its exit status is {process.poll()}.")


@dataclass
class Fault:
    """Applies `action` to the next `count` requests whose request line matches `pattern`."""

    pattern: str
    action: str | tuple[int, str]  # "reset", "hang", "truncate", or an HTTP status and an S3 error code
    count: float = float("inf")


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards requests that have no body to `server`, each after `latency` seconds."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, server, latency=0.0):
        super().__init__((LOOPBACK, 0), _ProxyHandler)
        self.upstream_port, self.latency = server.port, latency
        self.endpoint = f"http://{LOOPBACK}:{self.server_address[1]}"
        self.faults, self.requests, self.response_bytes = [], [], 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def record_request(self, request_line):
        """Record a request, and return the action of the first fault that matches it, or None."""
        with self.lock:
            self.requests.append(request_line)
            for fault in self.faults:
                if fault.count > 0 and re.search(fault.pattern, request_line):
                    fault.count -= 1
                    return fault.action
        return None

    def count_requests(self, pattern):
        return sum(bool(re.search(pattern, request_line)) for request_line in self.requests)


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection((LOOPBACK, self.server.upstream_port)) as upstream:
            for connection in (self.request, upstream):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.buffer = memoryview(bytearray(2**20))
            while self.forward_request(upstream):
                pass

    def forward_request(self, upstream):
        """Handle one request, and return whether the connection stays open."""
        request, _ = _receive_head(self.request)
        action = self.server.record_request(request.partition(b" HTTP/")[0].decode())
        has_body = not request.startswith(b"HEAD")
        time.sleep(self.server.latency)
        if action == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.request.close()
            return False
        if action == "hang":
            self.request.recv(1)  # until the client closes the connection
            return False
        if isinstance(action, tuple):
            status, code = action
            body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>"
            head = f"HTTP/1.1 {status} Error\r\nContent-Length: {len(body)}\r\n\r\n"
            self.request.sendall((head + body * has_body).encode())
            return True
        upstream.sendall(request)
        head, data = _receive_head(upstream)
        length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
        body_size = int(length[1]) if has_body and length else 0
        with self.server.lock:
            self.server.response_bytes += body_size
        if action == "truncate":
            self.request.sendall(head + data[: body_size // 2])
            return False
        self.request.sendall(head + data)
        remaining_size = body_size - len(data)
        while remaining_size > 0:
            if not (size := upstream.recv_into(self.buffer, min(remaining_size, len(self.buffer)), socket.MSG_WAITALL)):
                return False
            self.request.sendall(self.buffer[:size])
            remaining_size -= size
        return True


def _receive_head(connection):
    """Return the head of the next HTTP message, and the bytes that were received after it."""
    data = b""
    while b"\r\n\r\n" not in data:
        if not (block := connection.recv(4096)):
            raise ConnectionResetError
        data += block
    head, separator, remainder = data.partition(b"\r\n\r\n")
    return head + separator, remainder
