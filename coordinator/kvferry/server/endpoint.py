"""Serves /metrics and /health. Its threads ask the coordinator's thread for a status, and do the rest themselves."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from queue import Empty, SimpleQueue
from socketserver import ThreadingTCPServer

import msgspec
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from kvferry.config import MetricsConfig
from kvferry.errors import ConfigError
from kvferry.manager.address import HostPort
from kvferry.protocol.status import Status
from kvferry.server.meter import Reading
from kvferry.server.metrics import families

log = logging.getLogger(__name__)

_LOOP_TIMEOUT = 2.0  # Seconds that a request waits for the event loop.

Read = Callable[[], tuple[Status, Reading]]
Post = Callable[[Callable[[], object]], None]


@contextmanager
def serving_metrics(config: MetricsConfig, read: Read, post: Post) -> Iterator[str]:
    """Gives the URL of the metrics."""
    try:
        server = _Server(config, read, post)
    except (OSError, TypeError) as error:  # The latter is for a name that IDNA cannot encode.
        raise ConfigError(
            f"cannot serve metrics on port {config.port} of {config.host!r}: {error}; "
            "choose another metrics.port or metrics.host"
        ) from None
    url = str(HostPort(config.host, server.server_address[1])).replace("tcp", "http", 1) + "/metrics"
    log.info("serving metrics at %s", url)
    with server:
        threading.Thread(target=server.serve_forever, name="kvferry-metrics", daemon=True).start()
        try:
            yield url
        finally:
            server.socket.shutdown(socket.SHUT_RDWR)  # Or the server would take half a second to notice.
            server.shutdown()


class _Server(ThreadingTCPServer, Collector):
    allow_reuse_address = daemon_threads = True

    def __init__(self, config: MetricsConfig, read: Read, post: Post) -> None:
        self.address_family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        super().__init__((config.host, config.port or 0), _Handler)
        self._read, self._post = read, post
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def read_status(self) -> tuple[Status, Reading]:
        """Raises `Empty` if the coordinator's thread does not answer."""
        answer: SimpleQueue[tuple[Status, Reading]] = SimpleQueue()
        self._post(lambda: answer.put(self._read()))
        return answer.get(timeout=_LOOP_TIMEOUT)

    def collect(self) -> Iterator[Metric]:
        return families(*self.read_status())

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a request for metrics failed", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        try:
            if path == "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._send(HTTPStatus.OK, content_type, encode(self.server.registry))
            elif path == "/health":
                problems = self.server.read_status()[0].problems
                self._send_health(HTTPStatus.OK, "degraded" if problems else "ok", problems)
            else:
                self._send(HTTPStatus.NOT_FOUND, "text/plain", b"Try /metrics or /health\n")
        except Empty:
            problem = f"the coordinator did not answer in {_LOOP_TIMEOUT:g} s"
            self._send_health(HTTPStatus.SERVICE_UNAVAILABLE, "stalled", [problem])

    def log_message(self, *_: object) -> None:
        """Scrapes are not logged."""

    def _send_health(self, code: HTTPStatus, health: str, problems: list[str]) -> None:
        self._send(code, "application/json", msgspec.json.encode({"status": health, "problems": problems}) + b"\n")

    def _send(self, code: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
