"""Listens on a socket with uvicorn, and shuts down in order."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn

from metalrt._server.app import App, is_loopback
from metalrt._server.engine import Engine

_IDLE = 120  # seconds; longer than clients keep a connection, so that none reuses a closing one
_GRACE = 1.0  # seconds in which clients may read the end of their streams


def listen(host: str, port: int, key: str | None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not key and not is_loopback(str(address[0])):
            raise ValueError(f"--host {host} is open to other machines, so it needs --api-key")
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit this. Without it a token may wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


class Server(uvicorn.Server):
    """Serves until Ctrl-C or SIGTERM, which end every answer with an error."""

    def __init__(self, app: App, engine: Engine) -> None:
        config = uvicorn.Config(app, lifespan="off", ws="none", log_level="error")
        config.timeout_keep_alive = _IDLE
        super().__init__(config)
        self._engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, it does not raise the signal again. A second one kills."""
        signal.signal(sig, signal.SIG_DFL)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.refusing = True
        asyncio.get_running_loop().call_later(_GRACE, self._drop_clients)
        await super().shutdown(sockets)
        await asyncio.to_thread(self._engine.close)

    def _drop_clients(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
