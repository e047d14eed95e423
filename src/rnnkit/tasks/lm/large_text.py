"""A language model's corpus that is too large for memory. It is sampled, then tokenised into a temporary file."""

from collections.abc import Callable

from rnnkit.batch import Batch
from rnnkit.errors import DataError
from rnnkit.inputs.base import Tokenized
from rnnkit.io.examples import Dataset, Text
from rnnkit.kernels.jit import cache_folder
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.lm.corpus import Corpus
from rnnkit.tasks.lm.defaults import language_defaults
from rnnkit.tasks.lm.task import LanguageModel
from rnnkit.tasks.lm.token_file import mapped_tokens


class LargeText:
    """The `OutOfCore` data of `lm`. The vocabulary and the default hyperparameters are fitted to `sample`.

    Both the sample and the token file exclude the validation text, `held_out`.
    """

    def __init__(self, corpus: Corpus, hold_out: bool, log: Callable[[str], None]) -> None:
        self._corpus = corpus
        self._log = log
        log(f"{corpus.path}: too large to keep in memory; the tokens and the defaults follow from a sample")
        survey = corpus.survey()
        self.checksum = survey.checksum
        self._left_out = survey.held_out if hold_out else {}
        self.held_out = corpus.examples(list(self._left_out.values()))
        pieces = survey.without(self._left_out)
        self.scale = survey.characters / sum(map(len, pieces))
        description = (
            f"{survey.characters:,} characters of {'running text' if corpus.stream else 'an item a line'}, sampled"
        )
        self.sample: Dataset[Text] = Dataset(corpus.examples(pieces), str(corpus.path), description)

    def defaults(self, tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        return language_defaults(tokenized, overrides, round(tokenized.size * self.scale))

    def batch(self, task: LanguageModel, initial: LanguageModel | None) -> Batch:
        """Tokenise the whole corpus, and update `task`, which was fitted to the sample, with the full token counts."""
        folder = cache_folder()  # the system's temporary folder is often in memory
        self._log(f"tokenising into a temporary file in {folder}")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            batch, counts = mapped_tokens(folder, self._corpus.blocks(self._left_out), task.features, task.window)
        except OSError as error:
            advice = "set RNNKIT_CACHE to another folder"
            raise DataError(f"{folder}: cannot be written: {error.strerror}; {advice}") from error
        task.count(counts, initial)
        task.known = task.known[:0]
        return batch
