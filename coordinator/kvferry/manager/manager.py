"""The `BaseManager` through which every process reaches the coordinator.

The server registers what it hosts with the standard `register`; see `server/registry.py`. A caller connects, passes the
standard HMAC greeting, and opens one of the registered types. In place of a standard proxy, which can neither time out
nor give anything up when its connection closes, the caller gets a `Link`, and the event loop serves the other end.
"""

import errno
import threading

from kvferry.errors import OtherProtocol, Refused
from kvferry.manager.admission import STARTING, Admission
from kvferry.manager.stdlib import MsgspecManager, Server
from kvferry.manager.wire import Wire
from kvferry.protocol.version import PROTOCOL, Version


class CoordinatorManager(MsgspecManager):
    def listen(self, admission: Admission) -> Server:
        """Greet connections in the background, and let `admission` decide what becomes of each."""
        server = self.get_server()
        server.opener = lambda typeid, version: admission.admit(typeid, version, self.registered(typeid))
        server.on_wrong_key = admission.note_wrong_key
        threading.Thread(target=server.serve_forever, name="kvferry-manager", daemon=True).start()
        return server

    def open(self, typeid: str) -> Wire:
        """Connect to a new object of a registered type, or to one of the calls that `Admission.lifecycle` has."""
        reply, wire = self.call_open(typeid, str(Version()))
        if reply is None:
            return wire
        wire.close()
        if reply == STARTING:
            raise BlockingIOError(errno.EAGAIN, "one is starting or ending")
        if isinstance(reply, dict):
            raise Refused(f"the coordinator at {self._where} {reply['refused']}")
        theirs = Version.parse(reply)
        mend = "`kvferry serve --replace` upgrades it" if theirs.protocol < PROTOCOL else "upgrade kvferry here"
        raise OtherProtocol(f"the coordinator at {self._where} is kvferry {theirs} but this is {Version()}; {mend}")
