"""A receiver of notifications on loopback, for Apprise's json:// URLs."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "t0ken-in-the-path"
PASSWORD = "passw0rd-of-the-user"


class Receiver:
    """Keeps the messages that it accepts. `status` is its answer, and while `hangs` is set it gives none."""

    def __init__(self):
        self.messages, self.attempts, self.status, self.hangs = [], 0, 200, False
        self._closed = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = receiver.status
                receiver.attempts += 1
                if receiver.hangs:
                    receiver._closed.wait()
                    return
                if status == 200:
                    receiver.messages.append(message)
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(self.path)))
                    self.end_headers()
                    self.wfile.write(self.path.encode())  # Servers do quote the URL.

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        # rto keeps Apprise's own timeout from ending a hang.
        self.url = f"json://user:{PASSWORD}@127.0.0.1:{self._server.server_port}/{TOKEN}?rto=600"

    @property
    def titles(self):
        return [message["title"] for message in self.messages]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()


def shows_a_secret(text):
    return TOKEN in text or PASSWORD in text
