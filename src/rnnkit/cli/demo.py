"""rnnkit demo: two small models, trained on data inside the package."""

from time import monotonic

import rnnkit

_SENTENCES = (
    "arrive Taipei on November 2",
    "leave Taipei on November 2",
    "I want to fly from Tromsø to Quito on May 5",
)


def demo() -> None:
    """Train two small models on bundled data, and show their results."""
    from rnnkit.data.demo import dinosaur_names, travel_sentences

    names = dinosaur_names()
    print(f"Learning to spell from {len(names)} dinosaur names...", flush=True)
    started = monotonic()
    model = rnnkit.train("lm", names, quiet=True)
    print(f"Trained in {monotonic() - started:.1f} s. Names that are not in the list:")
    for name in model.sample(10, temperature=0.7, only_new=True, seed=0):
        print(f"  {name}")

    sentences = travel_sentences(2000)
    print(f"\nLearning to fill slots from {len(sentences):,} synthetic travel requests...", flush=True)
    started = monotonic()
    tagger = rnnkit.train("tag", sentences, epochs=6, quiet=True)
    print(f"Trained in {monotonic() - started:.1f} s.")
    for sentence, result in zip(_SENTENCES, tagger.predict(_SENTENCES), strict=True):
        print(f"  {sentence}")
        for span in result.spans:
            print(f"    {span.label}: {span.text} ({span.confidence:.0%})")
    print("\nNext, train on your own file: rnnkit train --help")
