"""An HTTP/2 client that leaves flow control to the test."""

import json
from collections import defaultdict

import h2.connection
import h2.events


class H2Client:
    def __init__(self, server):
        self.socket = server.connect()
        self.status, self.bodies = {}, defaultdict(bytes)
        self.ended, self.reset, self.starved = set(), set(), set()
        self._h2 = h2.connection.H2Connection()
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(2**30)  # only streams are held back

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def begin(self, method, path):
        stream = self._h2.get_next_available_stream_id()
        head = {":method": method, ":path": path, ":scheme": "http", ":authority": "localhost"}
        self._h2.send_headers(stream, list(head.items()), end_stream=method == "GET")
        self._flush()
        return stream

    def send(self, stream, data, end=False):
        self._h2.send_data(stream, data, end_stream=end)
        self._flush()

    def post(self, path, body):
        self.send(stream := self.begin("POST", path), json.dumps(body).encode(), end=True)
        return stream

    def cancel(self, stream):
        self._h2.reset_stream(stream)
        self._flush()

    def feed(self, stream):
        self.starved.remove(stream)
        self._h2.increment_flow_control_window(2**30, stream)
        self._flush()

    def read_until(self, condition):
        while not condition():
            data = self.socket.recv(2**16)
            assert data, "the connection was closed"
            for event in self._h2.receive_data(data):
                self._note(event)
            self._flush()

    def answer(self, stream):
        self.read_until(lambda: stream in self.ended)
        return self.status[stream], self.bodies[stream]

    def _note(self, event):
        assert not isinstance(event, h2.events.ConnectionTerminated)
        if isinstance(event, h2.events.ResponseReceived):
            self.status[event.stream_id] = int(dict(event.headers)[b":status"])
        elif isinstance(event, h2.events.DataReceived):
            self.bodies[event.stream_id] += event.data
            if event.stream_id not in self.starved:
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, h2.events.StreamEnded):
            self.ended.add(event.stream_id)
        elif isinstance(event, h2.events.StreamReset):
            self.reset.add(event.stream_id)

    def _flush(self):
        self.socket.sendall(self._h2.data_to_send())
