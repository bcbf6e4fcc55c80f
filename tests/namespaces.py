"""Network namespaces on a bridge, which stand for hosts. None of them has a route to anything else.

They have no names, so they end with the processes that are in them, however a test ends.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def can_make_namespaces():
    return shutil.which("ip") and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(not can_make_namespaces(), reason="needs iproute2, and the right to use it")


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _returning():
    with open(_OWN, "rb") as before:  # noqa: PTH123
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


class Namespace:
    def __init__(self, stack, address):
        self.address = address
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            self.fd = os.open(_OWN, os.O_RDONLY)
        stack.callback(os.close, self.fd)
        self.ip("link set lo up")

    @contextmanager
    def entered(self):
        """The sockets that this thread makes, and the processes that it starts, are in the namespace."""
        with _returning():
            _check(_libc.setns(self.fd, _CLONE_NEWNET))
            yield

    def ip(self, *commands):
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Network(Namespace):
    """The namespace with the bridge. It has an address too, for the test itself and for the directory."""

    def __init__(self, stack):
        super().__init__(stack, "192.0.2.1")
        self._stack, self._hosts = stack, []
        bridge = "link add name switch address 02:00:00:00:00:01 type bridge"  # A port's address would leave with it.
        self.ip(bridge, f"address add {self.address}/24 dev switch", "link set switch up")

    def add_host(self):
        self._hosts.append(host := Namespace(self._stack, f"192.0.2.{len(self._hosts) + 2}"))
        far_end = f"eth0 netns /proc/{os.getpid()}/fd/{host.fd}"
        self.ip(f"link add {self._port(host)} up master switch type veth peer name {far_end}")
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    @contextmanager
    def without(self, host):
        """Its packets vanish, and neither side is told."""
        self.ip(f"link set {self._port(host)} nomaster")
        try:
            yield
        finally:
            self.ip(f"link set {self._port(host)} master switch")

    def _port(self, host):
        return f"port{self._hosts.index(host)}"
