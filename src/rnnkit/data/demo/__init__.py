"""The data sets that `rnnkit demo` trains on."""

from rnnkit.data.demo.dinosaurs import dinosaur_names
from rnnkit.data.demo.travel import travel_sentences

__all__ = ["dinosaur_names", "travel_sentences"]
