"""A server on loopback that speaks OpenAI's chat interface, with replies from a script."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import launch
from frictive.cli import main


@contextmanager
def serving(script):
    """`script(call)` gives the reply's text, changes to the choice, or a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": "scripted"}]})

        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            call |= {"text": "\n".join(turn["content"] for turn in call["messages"]), "headers": dict(self.headers)}
            server.calls.append(call)
            reply = script(call)
            if isinstance(reply, tuple):
                return self.send(*reply)
            choice = {"message": {"content": reply}} if isinstance(reply, str) else reply
            return self.send(200, {"choices": [{"finish_reason": "stop"} | choice]})

        def send(self, status, body):
            content = json.dumps(body).encode()
            self.send_response(status)
            for header in ("Content-Type", "application/json"), ("Content-Length", len(content)), ("retry-after-ms", 1):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):  # a client that was killed or gave up
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def evaluate(kind, *words, **flags):
    main(launch.words("eval", kind, *words, output_dir="report", **flags))
    return json.loads(Path("report/report.json").read_text())


def values(report, system):
    return {name: one["value"] for name, one in report["results"][system].items()}
