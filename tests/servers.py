"""A small JSON server on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def json_server(answer):
    """Yields its URL. `answer` gets the request, with `path`, `headers` and `body`, and returns a status and JSON.

    It may set the reply's further headers as `request.reply_headers`.
    """

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = answer(self)
            payload = json.dumps(content).encode()
            with contextlib.suppress(ConnectionError):  # The client may have given up.
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(payload)))
                for header in getattr(self, "reply_headers", {}).items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(payload)

        do_GET = do_POST = do_PATCH = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
