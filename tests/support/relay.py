"""A TCP relay on loopback, whose connections a test can cut, or hold still."""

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
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.cut()
        self.server_close()

    def cut(self):
        for client in list(self.clients):
            _end(client)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.clients.add(self.request)
        address, flowing = ("127.0.0.1", self.server.target_port), self.server.flowing
        with contextlib.suppress(ConnectionError), socket.create_connection(address) as target:
            upward = threading.Thread(target=_copy, args=(self.request, target, flowing))
            upward.start()
            _copy(target, self.request, flowing)
            upward.join()
        self.server.clients.discard(self.request)


def _copy(source, sink, flowing):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            flowing.wait()
            sink.sendall(data)
    flowing.wait()
    _end(sink)


def _end(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
