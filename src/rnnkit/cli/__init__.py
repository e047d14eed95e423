"""The command line: it parses arguments, calls the Python API and prints. `--help` loads neither NumPy nor PyTorch."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, TextIO

from cyclopts import App, CycloptsError, Parameter

from rnnkit.cli.anomalies import anomalies
from rnnkit.cli.commands import evaluate, export, info, inspect, listen, predict, quantize, sample, train
from rnnkit.cli.demo import demo
from rnnkit.cli.vectors import decode, nearest
from rnnkit.errors import Error, is_out_of_memory

_COMMANDS: list[Callable[..., None]]
_COMMANDS = [
    demo,
    train,
    evaluate,
    predict,
    anomalies,
    listen,
    nearest,
    decode,
    sample,
    info,
    inspect,
    export,
    quantize,
]


def _app(arguments: Sequence[str]) -> App:
    """Build the parser. To start quickly, it has the flags of only the command that the arguments name."""
    app = App(
        name="rnnkit",
        help="Train and run recurrent networks fast on a CPU.",
        help_format="plaintext",
        exit_on_error=False,
        print_error=False,
        result_action="return_value",
        suppress_keyboard_interrupt=False,
        default_parameter=Parameter(negative_iterable=(), show_default=False),
    )
    for order, function in enumerate(_COMMANDS):
        if (name := "test" if function is evaluate else function.__name__) in arguments:
            app.command(function, name=name, sort_key=order)
        else:
            app.command(App(name, help=str(function.__doc__).splitlines()[0], sort_key=order))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `rnnkit` command line. A user error prints a message and exits with status 2."""
    if arguments is None:  # we own the process, so collect garbage rarely: scanning PyTorch's objects is slow
        gc.set_threshold(100_000, 20, 100)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        _app(sys.argv[1:] if arguments is None else arguments)(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if is_out_of_memory(error):
            _fail("out of memory; use less data, or a lower --hidden or --batch-tokens")
        if isinstance(error, Error | CycloptsError):
            _fail(str(error))
        if isinstance(error, ModuleNotFoundError):  # an install for prediction alone has no PyTorch
            _fail(f"this needs the package {error.name}: in rnnkit's folder, run pip install .")
        raise
    finally:
        _flush_or_discard(sys.stdout)
        _flush_or_discard(sys.stderr)


def _fail(message: str) -> NoReturn:
    from rnnkit.io.messages import say

    say(f"rnnkit: {message}")
    sys.exit(2)


def _flush_or_discard(stream: TextIO | None) -> None:
    """Flush a stream, or else redirect it to the null device. A failed flush at exit would change the exit status."""
    if stream is not None:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
