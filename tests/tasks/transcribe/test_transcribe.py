import json
import math
from itertools import groupby, product

import numpy as np
import pytest
import soundfile
import torch
from toy_speech import LETTER_SECONDS, WORDS, say, utterances

import rnnkit
from rnnkit.batch import cut
from rnnkit.cli import main
from rnnkit.tasks.transcribe import TranscribeDecoding
from rnnkit.tasks.transcribe.task import edit_scores

TINY = {"hidden": 32, "layers": 1, "quiet": True, "threads": 1}
LONG = " ".join(WORDS * 2)


@pytest.fixture(scope="module")
def model():
    """One-directional, so that it can listen too."""
    options = {"epochs": 25, "learning_rate": 0.02, "batch_tokens": 600, "bidirectional": False}
    return rnnkit.train("transcribe", utterances(100), valid=utterances(30, seed=1), **TINY, **options)


def test_it_learns_and_spells_words_that_it_never_saw(model):
    scores = model.evaluate(utterances(20, seed=2))
    assert (scores["wer"], scores["cer"], scores["interval"]["metric"]) == (0, 0, "wer")
    new = ["badc", "cad", "dab bc"]
    assert [result.text for result in model.predict(list(map(say, new)))] == new


def test_words_are_timed(model):
    (result,) = model.predict([say("bad cab dc")])
    times = [time for word in result.words for time in (word.start, word.end)]
    assert [word.text for word in result.words] == ["bad", "cab", "dc"]
    assert times == pytest.approx(np.array([0, 3, 4, 7, 8, 10]) * LETTER_SECONDS, abs=LETTER_SECONDS)


def test_a_transcript_is_the_same_alone_in_a_batch_at_any_rate_and_after_saving(model, tmp_path):
    samples, rate = say(LONG, 44_100)
    soundfile.write(path := tmp_path / "stereo.flac", np.stack([samples, samples], 1), rate)
    model.save(tmp_path / "model.rnn")
    alone = model.predict([say(LONG)])[0]
    batch = rnnkit.load(tmp_path / "model.rnn").predict([say("ab"), np.zeros(0), say(LONG), path])
    assert (batch[2], batch[2].confidence) == (alone, pytest.approx(alone.confidence, rel=0.01))
    assert [result.text for result in batch] == ["ab", "", LONG, LONG]
    assert model.predict([np.zeros(0)])[0].words == []


def test_the_loss_sums_over_every_alignment(model):
    task, network = model.task, model.network
    examples = model.examples([((say("a")[0][:640], 8000), "aa"), ((say("b")[0][:320], 8000), "cab")])
    batch = task.batch(task.split([example.audio for example in examples]), examples)
    with torch.no_grad():
        output, loss = network.read(batch), network(batch).total.item()
        tables = [network.head.log_probs(output, each).double().exp() for each in task.spellings]
    expected = 0.0
    for spelling, weight, both in zip(task.spellings, (0.4, 1), tables, strict=True):
        texts = cut(batch.targets[spelling.name].values.tolist(), batch.targets[spelling.name].lengths)
        for table, text in zip(both.split((output.states.lengths * spelling.slots).tolist()), texts, strict=True):
            paths = product({0, *text}, repeat=len(table))
            right = [path for path in paths if [each for each, _ in groupby(path) if each] == text]
            expected -= weight * math.log(sum(table[range(len(table)), path].prod().item() for path in right))
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("unit", ["char", "word", "subword"])
def test_fusion_scores_a_text_as_the_language_model_does(model, unit):
    lm = rnnkit.train("lm", ["bad dab", "dab"] * 20, unit=unit, epochs=10, **TINY)
    scorer, total = model.task.scorer(TranscribeDecoding(lm=lm)), 0.0
    state = scorer.start
    for symbol in "bad dab":
        state, score = scorer.advance(state, symbol)
        total += score
    assert total + scorer.end_score(state) == pytest.approx(lm.predict("bad dab").log_prob, abs=1e-3)
    assert model.predict([say("bad dab")], lm=lm)[0].text == "bad dab"
    # Each slot is sure of its letter, but for one that is a little more like the c of a training word than like a d.
    choices = np.array([[model.task.alphabet.index(each) for each in (letter, "d")] for letter in "ba cab"])
    log_probs = np.log([[0.6, 0.4] if letter == "c" else [1, 1e-9] for letter in "ba cab"])
    outputs = {"choices": choices, "log_probs": log_probs, "slots": np.array([6])}
    found = [model.task.decode(outputs, TranscribeDecoding(lm=each, lm_weight=1))["characters"] for each in (None, lm)]
    assert ["".join(map(chr, characters)) for characters in found] == ["ba cab", "ba dab"]


@pytest.mark.parametrize(("rate", "size", "beam"), [(8000, 123, None), (8000, 10**6, 1), (22_050, 4000, None)])
def test_a_stream_gets_the_transcript_of_the_whole(model, rate, size, beam):
    samples = say(LONG, rate)[0][:-100]
    samples = samples + np.random.default_rng(0).normal(0, 0.003, len(samples))
    listener = model.listen(beam=beam)
    early = "".join(listener.feed(samples[at : at + size], rate) for at in range(0, len(samples), size))
    rest = listener.finish()
    whole = model.predict([(samples, rate)], beam=beam)[0]
    assert len(early) > len(rest) > 0
    assert (early + rest, listener.transcript) == (whole.text, whole)
    assert listener.transcript.confidence == pytest.approx(whole.confidence, rel=0.01)
    with pytest.raises(rnnkit.Error, match="finished"):
        listener.feed(samples)


def test_the_commands(model, tmp_path, capsys):
    model.save(saved := str(tmp_path / "model.rnn"))
    soundfile.write(wav := str(tmp_path / "a.wav"), *say("bad cab"))
    soundfile.write(raw := str(tmp_path / "a.raw"), *say("bad cab", 16_000), "PCM_16")
    for command in (["predict", saved, wav], ["listen", saved, wav], ["listen", saved, raw, "--rate", "16000"]):
        main(command)
        assert capsys.readouterr().out == "bad cab\n"
    main(["listen", saved, wav, "--json"])
    assert [set(word) for word in json.loads(capsys.readouterr().out)["words"]] == [{"text", "start", "end"}] * 2
    main(["predict", saved, wav, "-o", str(table := tmp_path / "out.jsonl")])
    row = json.loads(table.read_text())
    assert row["prediction"] == "bad cab"
    assert 0 < row["confidence"] == pytest.approx(model.predict(tmp_path / "a.wav").confidence, rel=0.01)


def test_what_cannot_be_learned_from_is_named_and_skipped(tmp_path, capsys):
    for name in ("good", "short", "exact"):
        soundfile.write(tmp_path / f"{name}.wav", *say("ab"))
    (tmp_path / "broken.wav").write_bytes(b"RIFF")
    rows = ["audio,text", "good.wav, a  b ", "short.wav,aaaaaa", "exact.wav,ababababab", "broken.wav,ab", "good.wav,"]
    (table := tmp_path / "train.csv").write_text("\n".join(rows))
    trained = rnnkit.train("transcribe", table, **TINY | {"epochs": 4, "quiet": False})
    said = capsys.readouterr().err
    for notice in ("skipped 1 (no transcript)", "skipped 2 of 4", "short.wav: 0.2 s is too short", "broken.wav"):
        assert notice in said
    assert all(math.isfinite(epoch.train_loss) for epoch in trained.history.epochs)
    assert (trained.task.counts, trained.task.singletons) == ([], 3)
    with pytest.raises(rnnkit.Error, match=r"broken\.wav"):
        trained.evaluate(table)
    with pytest.raises(rnnkit.Error, match="--no-bidirectional"):
        trained.listen()


def test_going_on_with_a_new_letter_keeps_what_was_learned(model):
    more = rnnkit.train("transcribe", [(say("ab"), "aé")], start_from=model, epochs=1, learning_rate=1e-6, quiet=True)
    assert more.task.alphabet == [*model.task.alphabet, "é"]
    assert more.predict([say("bad cab")])[0].text == "bad cab"
    assert model.evaluate([(say("ab"), "aé")])["unseen_labels"] == ["é"]


def test_error_rates_count_edits_over_the_whole_set():
    scores = edit_scores(["the cat sat", "on"], ["the bat sat down", ""])
    assert (scores["wer"], scores["cer"], scores["words"]) == (3 / 4, 8 / 13, 4)
    assert (scores["interval"]["low"], scores["interval"]["high"]) == pytest.approx((2 / 3, 1))
