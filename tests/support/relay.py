"""A TCP relay on loopback, whose connections a test can cut."""

import contextlib
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port = self.server_address[1]
        self.target_port = target_port
        self.clients = set()
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.cut()
        self.server_close()

    def cut(self):
        for client in list(self.clients):
            _end(client)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.clients.add(self.request)
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            upward = threading.Thread(target=_copy, args=(self.request, target))
            upward.start()
            _copy(target, self.request)
            upward.join()
        self.server.clients.discard(self.request)


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    _end(sink)


def _end(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
