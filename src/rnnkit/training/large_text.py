"""A language model's corpus that is too large for memory. It is surveyed and tokenised once, into the cache."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rnnkit.data.examples import Dataset, Text
from rnnkit.data.modelfile import read_state, write_state
from rnnkit.errors import DataError, ModelFileError
from rnnkit.features.batch import Batch, State
from rnnkit.features.corpus import Corpus, Survey, file_stamps
from rnnkit.features.token_file import mapped_tokens, write_tokens
from rnnkit.kernels.jit import cache_folder
from rnnkit.tasks.base import Task
from rnnkit.tasks.lm import LanguageModel
from rnnkit.training.checkpoint import checksum
from rnnkit.training.progress import Progress

_MOST_CACHED = 6  # entries: the survey and the tokens of three corpora


class LargeText:
    """`sample` is what the tokens and the defaults are chosen from. It and the token file lack `held_out`."""

    def __init__(self, corpus: Corpus, hold_out: bool, progress: Progress) -> None:
        self._corpus = corpus
        self._progress = progress
        progress.say(f"{corpus.path}: too large to keep in memory; the tokens and the defaults follow from a sample")
        self.survey = Survey(**_cached(corpus, None, lambda _: corpus.survey()._asdict())[1])
        self._left_out = self.survey.held_out if hold_out else {}
        self.held_out = corpus.examples(list(self._left_out.values()))
        pieces = self.survey.without(self._left_out)
        self.scale = self.survey.characters / sum(map(len, pieces))
        """How many times larger the corpus is than the sample."""
        form = (
            f"{self.survey.characters:,} characters of {'running text' if corpus.stream else 'an item a line'}, sampled"
        )
        self.sample: Dataset[Text] = Dataset(corpus.examples(pieces), str(corpus.path), form)

    def batch(self, task: Task[Any, Any], earlier: Any) -> Batch:
        """The whole corpus. The task, which was fitted to the sample, is told of it."""
        assert isinstance(task, LanguageModel)

        def tokenise(folder: Path) -> State:
            self._progress.say(f"tokenising into {folder}")
            return {"counts": write_tokens(folder, self._corpus.blocks(self._left_out), task.features)}

        folder, found = _cached(self._corpus, [list(self._left_out), checksum(task.features.state())], tokenise)
        task.count(found["counts"], earlier)
        task.known = task.known[:0]
        return mapped_tokens(folder, task.features, task.window)


def _cached(corpus: Corpus, key: object, make: Callable[[Path], State]) -> tuple[Path, State]:
    """The folder that `make` has filled for this corpus and key, now or before, and what it returned.

    One process works at a time, so the processes of a machine share one copy. The list of the corpus's files is
    written last.
    """
    root, stamp = cache_folder() / "corpora", corpus.stamp()
    folder = root / hashlib.sha256(json.dumps([stamp, key]).encode()).hexdigest()[:16]
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        with (root / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for old in filter(_outdated, list(filter(Path.is_dir, root.iterdir()))):
                shutil.rmtree(old)
            folder.mkdir(exist_ok=True)
            os.utime(folder)
            with suppress(ModelFileError):  # missing, damaged or of another version
                return folder, read_state(folder / "state")
            for old in sorted(filter(Path.is_dir, root.iterdir()), key=os.path.getmtime)[:-_MOST_CACHED]:
                shutil.rmtree(old)
            write_state(folder / "state", state := make(folder))
            (folder / "files").write_text(json.dumps(stamp[0]))
            return folder, state
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise DataError(f"{root}: cannot be written: {error.strerror}; set RNNKIT_CACHE to another folder") from error


def _outdated(folder: Path) -> bool:
    """Whether an entry was never finished, or holds text whose files have changed or are gone."""
    try:
        stamps = json.loads((folder / "files").read_text())
        return file_stamps(map(Path, stamps)) != stamps
    except (OSError, ValueError):
        return True
