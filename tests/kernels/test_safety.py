"""What could crash or hang an interpreter runs in another: the tests in `isolated/`, which pytest does not collect."""

import os
import subprocess
import sys
from pathlib import Path


def test_nothing_faults_or_hangs():
    files = sorted((Path(__file__).parent / "isolated").glob("*.py"))
    command = [sys.executable, "-m", "pytest", "-v", "-x", "-p", "no:cacheprovider", *files]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[:3000]
    assert all(f"{file.name}::" in result.stdout for file in files)
