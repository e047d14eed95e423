"""The command that transcribes sound while it arrives."""

import sys
from pathlib import Path

import rnnkit
from rnnkit.cli.flags import DecodingFlags, Switch, given


def listen(
    model: str, file: str = "-", /, *, rate: int | None = None, json: Switch = False, decoding: DecodingFlags = None
) -> None:
    """Print the transcript of one recording while it arrives. The model was trained with --no-bidirectional.

    Args:
        model: The model file.
        file: A recording. Default: a WAV stream on standard input.
        rate: The sound has no header: it is one channel of 16-bit samples, so many a second.
        json: Print one JSON object at the end, with the time of each word.
    """
    from rnnkit.cli import output
    from rnnkit.io.audio import stream_audio
    from rnnkit.io.examples import printable

    def say(text: str) -> None:
        if text and not json:
            print(printable(text), end="", flush=True)

    listener = rnnkit.load(model).listen(**given(decoding))
    try:
        for piece in stream_audio(sys.stdin.fileno() if file == "-" else Path(file), rate):
            say(listener.feed(*piece))
    except KeyboardInterrupt:
        pass  # that is how a recording from a microphone ends
    say(listener.finish())
    output.write([output.as_json(listener.transcript) if json else ""])
