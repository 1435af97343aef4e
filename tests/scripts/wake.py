"""Stands in for Python when a launcher starts its template. See `warm.py`."""

import json
import os
import socket
import sys

del os.environ["PYTHON_EXEC"]
listed = os.listdir("/proc/self/fd")
numbers = [int(each) for each in listed if int(each) > 2 and os.path.exists(f"/proc/self/fd/{each}")]
bell = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
if bell.connect_ex(f"\0{os.environ['TEST_MARK']}"):  # Only a job's first template is warm.
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
socket.send_fds(bell, [json.dumps([sys.argv[1:], dict(os.environ), numbers]).encode()], numbers)
