"""Draws notes as a piano roll: time runs to the right and pitch upwards, wrapped into lines like a score."""

import io
import math

from rnnkit.errors import require
from rnnkit.tasks.music.notes import SOFTWARE_TAG, Notes, pitch_name

_WIDTH, _MARGIN, _GAP = 1280, 44, 30  # in pixels: a line's width, the side margins, the gap between lines
_BEATS_PER_LINE = 64  # a multiple of this if the piece would need more than `_MAX_LINES`
_MAX_LINES = 16
_BLACK_KEYS = (1, 3, 6, 8, 10)
_COLOURS = ("#2563c9", "#d9730d", "#1f9461", "#a23bb8", "#c9303e", "#0e8fa3")  # one per instrument, cycled
_PREFIX_COLOUR, _TEXT_COLOUR, _GRID_COLOUR, _BLACK_KEY_COLOUR = "#9aa0a8", "#40454d", "#d5d9de", "#f1f3f5"


def picture_bytes(notes: Notes, prefix_notes: int = 0) -> bytes:
    """Draw the notes as a PNG file. The first `prefix_notes`, which the model did not generate, are grey."""
    images, drawing, png = (require(f"PIL.{name}", "music") for name in ("Image", "ImageDraw", "PngImagePlugin"))
    end = (notes["start"] + notes["duration"]).max(initial=1)
    beats = min(_BEATS_PER_LINE * math.ceil(end / _BEATS_PER_LINE / _MAX_LINES), 16 * math.ceil(end / 16))
    pitches = notes["pitch"].tolist() or [60]
    keys = range(min(min(pitches) - 1, max(pitches) - 11), max(pitches) + 2)  # an octave or more, so that C is there
    lines, key_height, beat_width = math.ceil(end / beats), min(max(220 // len(keys), 3), 10), _WIDTH / beats
    line_height = len(keys) * key_height + _GAP
    image = images.new("RGB", (_WIDTH + 2 * _MARGIN, lines * line_height + _GAP // 2), "white")
    draw = drawing.Draw(image)

    def box(line: int, start: float, stop: float, pitch: int) -> tuple[int, int, int, int]:
        left, right = (_MARGIN + round((beat - line * beats) * beat_width) for beat in (start, stop))
        top = line * line_height + _GAP + (keys[-1] - pitch) * key_height
        return left, top, max(right - 2, left + 1), top + key_height - 1

    for line in range(lines):
        first, last = line * beats, (line + 1) * beats
        for pitch in keys:
            left, top, right, bottom = box(line, first, last, pitch)
            if pitch % 12 in _BLACK_KEYS:
                draw.rectangle((left, top, right, bottom), _BLACK_KEY_COLOUR)
            if pitch % 12 == 0:
                draw.line((left, bottom, right, bottom), _GRID_COLOUR)
                draw.text((left - 6, (top + bottom) / 2), pitch_name(pitch), _TEXT_COLOUR, anchor="rm")
        for beat in range(first, last, 4 * math.ceil(beats / _BEATS_PER_LINE)):
            left, top, _, _ = box(line, beat, beat, keys[-1])
            draw.line((left, top, left, top + len(keys) * key_height - 1), _GRID_COLOUR)
            draw.text((left, top - 3), f"beat {beat}" if beat == first else str(beat), _TEXT_COLOUR, anchor="lb")

    programs = sorted(set(notes["program"].tolist()))
    for number, (start, duration, pitch, _, program) in enumerate(notes.tolist()):
        colour = _PREFIX_COLOUR if number < prefix_notes else _COLOURS[programs.index(program) % len(_COLOURS)]
        for line in range(int(start // beats), math.ceil((start + duration) / beats)):
            held = max(start, line * beats), min(start + duration, (line + 1) * beats)
            draw.rectangle(box(line, *held, pitch), colour)

    stream, text = io.BytesIO(), png.PngInfo()
    text.add_text("Software", SOFTWARE_TAG)
    image.save(stream, "PNG", pnginfo=text)
    return stream.getvalue()
