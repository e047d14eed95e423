import itertools
import json
import random

import pytest
import sacrebleu
import torch

import rnnkit
from rnnkit.cli import main
from rnnkit.data.demo import travel_sentences
from rnnkit.inputs.text.reversible import ReversibleTokenizer
from rnnkit.inputs.text.vocabulary import RESERVED
from rnnkit.tasks.metrics.texts import translation_scores
from rnnkit.tasks.translate.reader import Pair, read_pairs

QUICK = {"hidden": 24, "quiet": True, "threads": 1}


def reversals(count, seed, letters="abcdefgh"):
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 6))) for _ in range(count)]
    return [(word, " ".join(word[::-1].upper())) for word in words]


@pytest.fixture(scope="module")
def model():
    return rnnkit.train("translate", reversals(800, 0), epochs=10, **QUICK)


def test_it_learns_with_a_unit_for_each_side(model):
    assert (model.options.unit, model.task.target.symbols.tokenizer.unit) == ("char", "word")
    assert model.evaluate(reversals(100, 1))["exact_match"] > 0.85
    assert model.predict("bead").text == model.predict(" BEAD ").text == "D A E B"


def test_it_learns_without_attention():
    pairs = [(word, " ".join(word.upper())) for word, _ in reversals(900, 0)]
    plain = rnnkit.train("translate", pairs[:800], attention=False, epochs=10, **QUICK)
    assert plain.network.head.keys is None
    assert plain.evaluate(pairs[800:])["exact_match"] > 0.7


def test_a_batch_equals_its_members_even_if_empty_or_long(model):
    inputs = [*(source for source, _ in reversals(30, 2)), "", "   ", "zzz ?", "abc" * 2000]
    together = model.predict(inputs, n_best=3)
    for text, result in zip(inputs, together, strict=True):
        assert model.predict(text, n_best=3) == result
    assert [result.text for result in together[30:32]] == ["", ""]
    assert len(together[-1].text.split()) <= model.task.target.max_length
    assert len({together[0].text, *(other.text for other in together[0].alternatives)}) == 3


@pytest.mark.parametrize("options", [{}, {"attention": False, "cell": "gru"}])
def test_beam_search_matches_exhaustive_enumeration(options, monkeypatch):
    tiny = rnnkit.train("translate", reversals(40, 0, "ab"), epochs=1, precision="float32", **QUICK | options)
    monkeypatch.setattr(type(tiny.task.target), "max_length", 4)
    every = [" ".join(each) for n in range(5) for each in itertools.product("AB", repeat=n)]
    batch = tiny.task.batch(tiny.task.split(["abb"]), [Pair("abb", tuple(every))])
    with torch.no_grad():
        logits = tiny.network.head.teacher_force(tiny.network.read(batch), batch)
    steps = logits.log_softmax(1)[range(len(logits)), batch.targets["references"].values]
    scores = dict(zip(every, steps.split([len(text.split()) + 1 for text in every]), strict=True))
    result = tiny.predict("abb", n_best=len(every), length_penalty=1)
    found = {each.text: each.log_prob for each in (result, *result.alternatives)}
    assert found == pytest.approx({text: own.sum().item() for text, own in scores.items()}, abs=1e-4)
    assert list(found) == sorted(every, key=lambda text: -scores[text].mean())


@pytest.mark.parametrize(
    ("texts", "unit"),
    [
        (
            [f"{' '.join(each.tokens)}, didn't we? (No. {at})" for at, each in enumerate(travel_sentences(200))],
            "subword",
        ),
        (["我们明天去北京。", "他说 OK 了"], "char"),
        (["AH0 B , K", "K , AH0 B"] * 9, "word"),
    ],
)
def test_tokens_join_to_the_text_again(texts, unit):
    tokenizer = ReversibleTokenizer.learn(texts, None)
    assert tokenizer.unit == unit
    assert [tokenizer.join(tokenizer.split(text)) for text in texts] == texts


@pytest.mark.parametrize("unit", ["char", "word", "subword"])
def test_text_may_spell_the_reserved_symbols(unit):
    texts = ["▁a b▁c </s>", "<unk> a ▁ b", "▁"]
    tokenizer = ReversibleTokenizer.learn(texts, unit)
    tokens = tokenizer.split_all(texts)
    assert list(map(tokenizer.join, tokens)) == texts
    assert set(RESERVED).isdisjoint(itertools.chain(*tokens))


def test_rows_of_one_source_are_its_references(tmp_path):
    (tmp_path / "a.tsv").write_text("Target\tSource\nR IY D\tread\nL IY D\tlead\nR EH D\tread\n\tnone\n")
    data = read_pairs(tmp_path / "a.tsv")
    assert data.examples == [Pair("read", ("R IY D", "R EH D")), Pair("lead", ("L IY D",))]
    assert data.skipped == {"no target": 1}
    assert read_pairs([("read", ["R IY D", "R EH D"])]).examples == data.examples[:1]
    assert read_pairs([(list("read"), ["R", "IY", "D"])]).examples[0].targets == ("R IY D",)
    with pytest.raises(rnnkit.DataError, match="tokens or several references"):
        read_pairs([("read", ["R", "IY", "D"])])


def test_scores_are_sacrebleus():
    texts = ["A dog runs on the grass.", "Two men sit on a bench, talking.", "A cat."]
    first = ["A dog runs over the grass.", "Two men sit on a bench and talk.", "The cat."]
    references = [[first[0], "The dog runs on the grass."], [first[1]], [first[2], "A cat."]]
    streams = [first, [references[0][1], None, "A cat."]]
    scores = translation_scores(references, texts)
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, streams).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, streams).score)
    assert scores["exact_match"] == pytest.approx(1 / 3)
    assert scores["interval"]["low"] <= scores["bleu"] <= scores["interval"]["high"]


def test_right_texts_get_full_scores_however_short_or_spaced():
    scores = translation_scores([["John\nSmith"], ["Anna\u00a0 Lee"]], ["John Smith", "Anna Lee"])
    assert (scores["bleu"], scores["chrf"], scores["exact_match"]) == pytest.approx((100, 100, 1))


def test_the_command_line_keeps_lines_aligned(model, tmp_path, capsys):
    model.save(path := str(tmp_path / "model.rnn"))
    (tmp_path / "in.txt").write_text("bead\n\nface\n")
    (tmp_path / "in.csv").write_text("target,source\nx,bead\n")
    main(["predict", path, str(tmp_path / "in.txt")])
    assert capsys.readouterr().out == "D A E B\n\nE C A F\n"
    main(["predict", path, str(tmp_path / "in.csv"), "--json", "--n-best", "2"])
    result = json.loads(capsys.readouterr().out)
    assert (result["text"], len(result["alternatives"])) == ("D A E B", 1)


def test_it_continues_with_new_tokens(model):
    more = rnnkit.train("translate", reversals(600, 3, "abcxy"), start_from=model, epochs=6, quiet=True, threads=1)
    assert more.predict("axy").text == "Y X A"


def test_it_continues_with_the_other_case(model):
    more = rnnkit.train("translate", [("Ab", "B a"), ("ab", "b A")], start_from=model, epochs=1, quiet=True)
    for earlier, later in (
        (model.task.features, more.task.features),
        (model.task.target.symbols, more.task.target.symbols),
    ):
        assert earlier.tokenizer.split("a") == earlier.tokenizer.split("A")
        assert {"a", "A"} <= set(later.vocabulary.tokens)


def test_subwords_know_rare_and_unseen_characters():
    texts = [" ".join(each.tokens).translate(dict.fromkeys(range(48, 58))) for each in travel_sentences(300)]
    pairs = [(text, text) for text in [*texts, "gate 12345 or 6789"]]
    task = rnnkit.train(
        "translate", pairs, valid=pairs[:2], unit="subword", target_unit="subword", epochs=1, **QUICK
    ).task
    text = " ".join(map(str, range(10_000))) + " ø 北京\n    indented"
    for symbols in (task.features, task.target.symbols):
        numbers = symbols.vocabulary.numbers(symbols.tokenizer.split(text))
        assert symbols.tokenizer.join(symbols.vocabulary.decode(numbers)) == text


def test_a_translation_that_reaches_the_length_limit_says_so(model, monkeypatch):
    assert not model.predict("bead").truncated
    monkeypatch.setattr(type(model.task.target), "max_length", 3)
    cut, whole, empty = model.predict(["beadfg", "be", ""], beam=1)
    assert (cut.text, cut.truncated, whole.truncated, empty.truncated) == ("G F D", True, False, False)


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("วันนี้อากาศดีมากและฉันจะไปตลาดกับแม่", "char"),
        ("きょうはとても天気がいいので公園へ行きます", "char"),
        ("ខ្ញុំចូលចិត្តញ៉ាំបាយជាមួយគ្រួសារ", "char"),
        ("我明天用iPhone给北京的朋友打电话", "zh"),
    ],
)
def test_bleu_splits_every_unspaced_script(reference, tokenizer):
    bleu = translation_scores([[reference]], [reference[:-1]])["bleu"]
    assert bleu == pytest.approx(sacrebleu.corpus_bleu([reference[:-1]], [[reference]], tokenize=tokenizer).score)
    assert bleu > 90


def test_the_best_epoch_for_unspaced_sentences_is_not_chosen_by_exact_match(model):
    pairs = [("we go to Beijing tomorrow", "我们明天去北京。"), ("he said so", "他是这么说的。")]
    assert rnnkit.train("translate", pairs, epochs=1, **QUICK).task.metric == "chrf"
    assert model.task.metric == "exact_match"
