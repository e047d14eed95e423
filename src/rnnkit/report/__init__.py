"""What a model learned and where it fails, as numbers and as one HTML page."""

from rnnkit.report.attention import Attention
from rnnkit.report.dynamics import Activations, GradientFlow
from rnnkit.report.inspection import Report, inspect
from rnnkit.report.mistakes import Mistake

__all__ = ["Activations", "Attention", "GradientFlow", "Mistake", "Report", "inspect"]
