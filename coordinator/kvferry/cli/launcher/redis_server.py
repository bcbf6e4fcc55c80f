"""A private Valkey or Redis server on loopback, which saves nothing."""

import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

REQUIREMENTS = "valkey-server or redis-server, and the remote extra"


def find_program() -> str | None:
    """None unless both a server and its Python client are installed."""
    return (shutil.which("valkey-server") or shutil.which("redis-server")) if find_spec("redis") else None


@contextmanager
def redis_server(program: str) -> Iterator[tuple[str, Any]]:
    """Gives its URL and a client, once it answers."""
    import redis
    from redis.backoff import ConstantBackoff
    from redis.retry import Retry

    port = free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    if shutil.which("setpriv"):  # The server then ends with this process, even if that is killed.
        command = ["setpriv", "--pdeathsig", "KILL", *command]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd="/", start_new_session=True) as server:
        try:
            with redis.Redis("127.0.0.1", port, retry=Retry(ConstantBackoff(0.1), 100)) as client:
                client.ping()
                yield f"redis://127.0.0.1:{port}", client
        finally:
            server.kill()


def free_port() -> int:
    """A port that the kernel gives to nobody else for a minute, because a closed connection still lingers on it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        port: int = listener.getsockname()[1]
    return port
