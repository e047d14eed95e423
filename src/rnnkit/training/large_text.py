"""A language model's corpus that is too large for memory. It is sampled, then tokenised into a temporary file."""

from typing import Any

from rnnkit.data.examples import Dataset, Text
from rnnkit.errors import DataError
from rnnkit.features.batch import Batch
from rnnkit.features.corpus import Corpus
from rnnkit.features.token_file import mapped_tokens
from rnnkit.kernels.jit import cache_folder
from rnnkit.tasks.base import Task
from rnnkit.tasks.lm import LanguageModel
from rnnkit.training.progress import Progress


class LargeText:
    """`sample` is what the tokens and the defaults are chosen from. It and the token file lack `held_out`."""

    def __init__(self, corpus: Corpus, hold_out: bool, progress: Progress) -> None:
        self._corpus = corpus
        self._progress = progress
        progress.say(f"{corpus.path}: too large to keep in memory; the tokens and the defaults follow from a sample")
        self.survey = corpus.survey()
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
        folder = cache_folder()  # the system's temporary folder is often in memory
        self._progress.say(f"tokenising into a temporary file in {folder}")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            batch, counts = mapped_tokens(folder, self._corpus.blocks(self._left_out), task.features, task.window)
        except OSError as error:
            advice = "set RNNKIT_CACHE to another folder"
            raise DataError(f"{folder}: cannot be written: {error.strerror}; {advice}") from error
        task.count(counts, earlier)
        task.known = task.known[:0]
        return batch
