"""Stands for the network, or an HTTP proxy, in front of one port on loopback."""

import contextlib
import socket
import threading
import time


class TcpRelay:
    def __init__(self, target_port, is_proxy=False):
        self.tunnels = []
        self.delay = 0  # Seconds per read of up to 64 kB.
        self._target = ("127.0.0.1", target_port)
        self._is_proxy = is_proxy
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._silenced = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def go_silent(self):
        """The open connections swallow everything from now on. New ones work."""
        self._silenced = len(self._sockets)

    def close(self):
        for end in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self._is_proxy:
                    self.tunnels.append(client.recv(4096).split()[1].decode())
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                pair = [client, socket.create_connection(self._target)]
                position = len(self._sockets)
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=(*ends, position), daemon=True).start()

    def _copy(self, source, sink, position):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(self.delay)
                if position >= self._silenced:
                    sink.sendall(data)
