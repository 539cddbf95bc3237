"""From tables to predictions, and to files."""

from torch_lifelong.model.analysis.backtest import Backtest
from torch_lifelong.model.analysis.monitoring import Check
from torch_lifelong.model.model import Model, load
from torch_lifelong.model.serve.predictor import JointPredictor, Predictor

__all__ = ["Backtest", "Check", "JointPredictor", "Model", "Predictor", "load"]
