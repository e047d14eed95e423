"""rnnkit demo: two small models, trained on data inside the package."""

from time import monotonic

import rnnkit

_SENTENCES = (
    "arrive Taipei on November 2",
    "leave Taipei on November 2",
    "I want to fly from Tromsø to Quito on May 5",
)


def demo() -> None:
    """Train and show the bundled examples."""
    _invent_dinosaurs()
    print()
    _fill_slots()
    print("\nNext, train on your own file: rnnkit train --help")


def _invent_dinosaurs() -> None:
    from rnnkit.data.demo import dinosaur_names

    names = dinosaur_names()
    print(f"Learning to spell from {len(names)} dinosaur names...", flush=True)
    started = monotonic()
    model = rnnkit.train("lm", names, quiet=True)
    print(f"Trained in {monotonic() - started:.1f} s. Names that are not in the list:")
    for name in model.sample(10, temperature=0.7, only_new=True, seed=0):
        print(f"  {name}")


def _fill_slots() -> None:
    from rnnkit.data.demo import travel_sentences

    sentences = travel_sentences(2000)
    print(f"Learning to fill slots from {len(sentences):,} synthetic travel requests...", flush=True)
    started = monotonic()
    model = rnnkit.train("tag", sentences, epochs=6, quiet=True)
    print(f"Trained in {monotonic() - started:.1f} s.")
    for sentence, result in zip(_SENTENCES, model.predict(_SENTENCES), strict=True):
        print(f"  {sentence}")
        for span in result.spans:
            print(f"    {span.label}: {span.text} ({span.confidence:.0%})")
