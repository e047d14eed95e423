"""Installs packages at the versions in constraints.txt. It takes pip's arguments, but runs uv, which is faster.

uv does not read pip's configuration, so this passes on where pip gets its packages. If uv fails, pip does the work.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
CONSTRAINTS = ["--constraint", str(Path(__file__).parent.parent / "constraints.txt")]


def pip_settings() -> dict[str, str]:
    """Read the settings of `pip install`. Its own section overrides the global one, and the environment both."""
    lines = subprocess.check_output([*PIP, "config", "list"], text=True).splitlines()
    pairs = [line.split("=", 1) for line in lines]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in pairs
        if key.startswith(section)
    }


def uv_options(settings: dict[str, str]) -> list[str]:
    options = ["--python", sys.executable, "--system-certs"]
    options += ["--index-strategy", "unsafe-best-match"]  # as pip does, choose among the versions of all indexes
    for name in ("index-url", "extra-index-url", "find-links", "trusted-host"):
        options += [f"--{name}={each}" for each in settings.get(name, "").split()]
    if settings.get("cert"):
        options.append(f"--cert={settings['cert']}")
    if settings.get("no-index", "").lower() in ("1", "true", "t", "yes", "y", "on"):
        options.append("--no-index")
    return options


def install_with_uv(arguments: list[str]) -> bool:
    if subprocess.call([*PIP, "install", "-q", *CONSTRAINTS, "uv"]):
        return False
    settings, environment = pip_settings(), dict(os.environ)
    if timeout := settings.get("default-timeout") or settings.get("timeout"):
        environment.setdefault("UV_HTTP_TIMEOUT", str(round(float(timeout))))
    if proxy := settings.get("proxy"):
        environment |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy}
    uv = [sys.executable, "-m", "uv", "pip", "install", *uv_options(settings)]
    return not subprocess.call([*uv, *arguments], env=environment)


if __name__ == "__main__":
    arguments = [*CONSTRAINTS, *sys.argv[1:]]
    if not install_with_uv(arguments):
        print("uv failed, so pip installs the packages", file=sys.stderr)
        sys.exit(subprocess.call([*PIP, "install", *arguments]))
