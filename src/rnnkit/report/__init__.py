"""What a model learned and where it fails, as numbers and as one HTML page."""

from rnnkit.report.dynamics import Activations, Attention, GradientFlow
from rnnkit.report.inspection import Mistake, Report, inspect

__all__ = ["Activations", "Attention", "GradientFlow", "Mistake", "Report", "inspect"]
