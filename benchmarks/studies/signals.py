"""Classifiers of DNA, numeric series, video and audio."""

import shutil
import tarfile
from pathlib import Path

import av
import numpy as np

from benchmarks.studies.recordings import fsdd
from benchmarks.studies.run import Run

_SPLITS = ("train", "valid", "test")


def splice(run: Run) -> dict:
    return _classified(run, *(run.data / f"splice/{split}.fasta" for split in _SPLITS))


def japanese_vowels(run: Run) -> dict:
    return _classified(run, run.data / "japanese-vowels/train.ts.gz", None, run.data / "japanese-vowels/test.ts.gz")


def basic_motions(run: Run) -> dict:
    """The set is too small for a validation slice, so its validation figure is on the training data."""
    return _classified(run, run.data / "basic-motions/train.ts", None, run.data / "basic-motions/test.ts")


def weizmann(run: Run) -> dict:
    return _classified(run, *(_clips(run) / f"{split}.tsv" for split in _SPLITS))


def weizmann_mp4(run: Run) -> dict:
    """Training and test clips alike are H.264 in MP4, at 25 frames a second and the encoder's default quality."""
    return _classified(run, *(_coded_clips(run) / f"{split}.tsv" for split in _SPLITS))


def spoken_digits(run: Run) -> dict:
    return _classified(run, fsdd(run) / "train.tsv", None, fsdd(run) / "test.tsv")


def _classified(run: Run, train: Path, valid: Path | None, test: Path) -> dict:
    model = run.train("classify", train, valid=valid)
    return {"valid_accuracy": model.history.best.score, "test_accuracy": model.evaluate(test)["accuracy"]}


def _clips(run: Run) -> Path:
    folder = run.folder("weizmann")
    if not (folder / "test.tsv").exists():
        with tarfile.open(run.data / "weizmann/clips.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        for split in _SPLITS:
            shutil.copyfile(run.data / f"weizmann/{split}.tsv", folder / f"{split}.tsv")
    return folder


def _coded_clips(run: Run) -> Path:
    source, folder = _clips(run), run.folder("weizmann-mp4/clips").parent
    if not (folder / "test.tsv").exists():
        for path in source.glob("clips/*.npz"):
            _encode(np.load(path)["frames"], folder / f"clips/{path.stem}.mp4")
        for split in _SPLITS:
            (folder / f"{split}.tsv").write_text((source / f"{split}.tsv").read_text().replace(".npz", ".mp4"))
    return folder


def _encode(frames: np.ndarray, path: Path) -> None:
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 25, height=frames.shape[1], width=frames.shape[2], pix_fmt="yuv420p")
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "gray")))
        file.mux(stream.encode())
