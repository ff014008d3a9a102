"""Time a command, or measure a script, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from typing import Any

Row = tuple[str, float, str]


def command(folder: str, line: str) -> float:
    """The seconds that a jaxirl command takes. Its compilation cache lives in `folder`."""
    began, env = time.perf_counter(), os.environ | {"JAXIRL_CACHE": f"{folder}/cache"}
    subprocess.run(
        [sys.executable, "-m", "jaxirl", *line.split()], cwd=folder, env=env, check=True, capture_output=True
    )
    return time.perf_counter() - began


def probe(script: str) -> dict[str, Any]:
    """Run a script that fills the dict `out`, and add its peak memory in GB. Linux only."""
    peak = "out['peak'] = int(next(l for l in open('/proc/self/status') if 'VmHWM' in l).split()[1]) / 1e6"
    prelude = "import json, time, numpy as np, jaxirl as ji\nout, now = {}, time.perf_counter"
    source = "\n".join([prelude, script, peak, "print(json.dumps(out))"])
    return dict(json.loads(subprocess.run([sys.executable, "-c", source], check=True, stdout=subprocess.PIPE).stdout))
