"""`python -m bench.contenders LIBRARY TASK` plays one role, prints one line of figures and waits to be killed."""

import importlib
import inspect
import os
import signal
import sys
import threading

import msgspec
import uvloop

from bench.meter import Meter
from bench.task import Task


def end_with_parent():
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


library, task = sys.argv[1], msgspec.json.decode(sys.argv[2], type=Task)
meter = Meter(task, output=os.dup(1))
os.dup2(2, 1)  # some peers log to standard output
threading.Thread(target=end_with_parent, daemon=True).start()
role = getattr(importlib.import_module(f"bench.contenders.{library}"), task.role)
if inspect.iscoroutinefunction(role):
    uvloop.run(role(task, meter))
else:
    role(task, meter)
