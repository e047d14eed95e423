"""The report of `rnnkit.inspect`: a model's learning curves, gradients, gates and errors, as data and as HTML."""

from rnnkit.report.dynamics import Activations, Attention, GradientFlow
from rnnkit.report.inspection import Mistake, Report, inspect

__all__ = ["Activations", "Attention", "GradientFlow", "Mistake", "Report", "inspect"]
