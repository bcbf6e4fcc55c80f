"""`Coordinator`: a server process that ends with its starter."""

from kvferry.client.admin import Admin
from kvferry.config import Config
from kvferry.manager.address import parse_address
from kvferry.manager.child import Child

_START_TIMEOUT = 30.0
_STOP_TIMEOUT = 300.0  # It may have a whole pool to write to disk.
_SLOWEST_ADOPTION = 1e9  # Bytes of the pool a second.


class Coordinator(Admin):
    """A coordinator in a process of its own, which ends with this one. Use it as a context manager."""

    address: str

    def __init__(self, config: Config | None = None) -> None:
        self.config = config or Config()
        super().__init__(str(parse_address(self.config.coordinator.address)), key=self.config.coordinator.key)
        self._child: Child | None = None

    @property
    def pid(self) -> int:
        if self._child is None:
            raise RuntimeError("the coordinator has not been started")
        return self._child.process.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def start(self) -> None:
        """Start it unless it is running. When this returns, the address answers and stores work."""
        if self.running:
            return
        self.stop()
        self._child = Child("the coordinator", "kvferry.server.main:serve_parent")
        try:
            self._child.send(self.config.replace({"coordinator.address": self.address}).to_builtins())
            self.address = self._child.receive(str, start_timeout(self.config))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._child:
            self._child.process.terminate()
            self._child.stop(_STOP_TIMEOUT)

    def __enter__(self) -> "Coordinator":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start_timeout(config: Config) -> float:
    """A coordinator reads its disk's tables, and the record of a pool that it adopts, before it answers."""
    return _START_TIMEOUT + config.host.size / _SLOWEST_ADOPTION
