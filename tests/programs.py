"""Running code in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def run(*command, cwd=REPOSITORY, check=True, **environment):
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    words = [str(word) for word in command]
    result = subprocess.run(
        words, cwd=cwd, env=variables, capture_output=True, text=True, timeout=900
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)
