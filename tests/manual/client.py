"""Stands in for `frictive`, `python` and the launchers. It hands its command and its streams to `server.py`."""

import json
import os
import socket
import sys
from pathlib import Path

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(os.environ["MANUAL_SOCKET"])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = {"command": sys.argv[1:], "folder": str(Path.cwd()), "environment": dict(os.environ)}
    connection.sendall(json.dumps(request).encode() + b"\n")
    sys.exit(int(connection.recv(8) or 1))
