from pathlib import Path

import pytest


@pytest.fixture
def write(tmp_path):
    """Write a file exactly as given, text as UTF-8, and return its path."""

    def write(name: str, content: str | bytes) -> Path:
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
