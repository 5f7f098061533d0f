"""Imports the libraries once, and runs each command that `client.py` sends in a fork of this process."""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import socketserver
import sys
import traceback
from pathlib import Path

from manual import shortening

PRELOADED = (
    *("frictive.models.bitsandbytes_import", "frictive.trainer.run", "frictive.inference.local", "peft"),
    *("transformers.models.llama.modeling_llama", "matplotlib.figure", "matplotlib.backends.backend_agg"),
)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        _, streams, *_ = socket.recv_fds(self.connection, 1, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        request = json.loads(self.rfile.readline())
        os.chdir(request["folder"])
        os.environ.update(request["environment"])
        self.wfile.write(str(exit_status(*request["command"])).encode())


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    parent = os.getppid()

    def service_actions(self):
        super().service_actions()
        if os.getppid() != self.parent:  # pytest was killed before it could end this process group
            os.killpg(os.getpid(), signal.SIGKILL)


def exit_status(program, *arguments):
    try:
        run(program, list(arguments))
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
            return 1
        return ending.code or 0
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def run(program, arguments):
    if program == "frictive":
        importlib.import_module("frictive.cli").main(arguments)
        return
    if program == "trl":  # as `trl` does, through Accelerate
        run("python", ["-m", f"trl.scripts.{arguments[0]}", *arguments[1:]])
        return
    while program != "python" and not arguments[0].endswith(".py"):  # a launcher's own options
        del arguments[0]
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).parent.resolve()))
    if arguments[0] == "-":
        exec(sys.stdin.read(), {"__name__": "__main__"})
    elif arguments[0] == "-c":
        exec(arguments[1], {"__name__": "__main__"})
    elif arguments[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    shortening.install()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    with Server(os.environ["MANUAL_SOCKET"], Handler) as server:
        print("ready", flush=True)
        server.serve_forever()
