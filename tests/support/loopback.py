import socket
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


@contextmanager
def reserved_port():
    """A port where nothing listens. A server may ask for it, and the kernel gives it to nobody."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free port for the length of a `with` block."""

    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def server_bind(self):
        self.socket.bind(self.server_address)  # The inherited one also asks DNS for a name.
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, request, client_address):
        """Clients hang up and refuse certificates on purpose; a fault in a handler still shows."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
