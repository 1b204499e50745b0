"""Train thousands of small neural networks at once, by backpropagation or by annealing."""

from ncjax import plot, stop
from ncjax.batch_learner import BatchLearner
from ncjax.data.dataset import Dataset, dataset
from ncjax.data.scaling import standardize
from ncjax.data.sources import stream
from ncjax.data.splits import split
from ncjax.kernel.vmap import plain_jax, vmap
from ncjax.learner import Learner
from ncjax.network.activations import Activation
from ncjax.network.feedback import feedback_alignment
from ncjax.network.functions import accuracy, backprop, deltas, error, forward
from ncjax.network.losses import Loss
from ncjax.network.network import Layer, Network, init
from ncjax.network.perturbation import node_perturbation
from ncjax.results.joining import concatenate
from ncjax.results.model import Model
from ncjax.results.run import Run, Status
from ncjax.results.sweep import Sweep
from ncjax.rules import schedules
from ncjax.rules.acceptance import metropolis
from ncjax.rules.annealing import anneal
from ncjax.rules.descent import delta_rule, momentum
from ncjax.rules.perturbation import weight_perturbation
from ncjax.rules.quickprop import quickprop
from ncjax.rules.rprop import rprop
from ncjax.rules.rule import Supplied
from ncjax.stop import Check
from ncjax.storage import load, save
from ncjax.sweeps.halving import halving
from ncjax.sweeps.settings import grid
from ncjax.sweeps.sweep import sweep
from ncjax.sweeps.train import train

# It needs scikit-learn, which is optional.
lazy import ncjax.estimators as estimators  # noqa: F401

__version__ = "0.3.0"

__all__ = [
    "Activation", "BatchLearner", "Check", "Dataset", "Layer", "Learner", "Loss", "Model", "Network", "Run",
    "Status", "Supplied", "Sweep", "accuracy", "anneal", "backprop", "concatenate", "dataset", "delta_rule",
    "deltas", "error", "feedback_alignment", "forward", "grid", "halving", "init", "load", "metropolis",
    "momentum", "node_perturbation", "plain_jax", "plot", "quickprop", "rprop", "save", "schedules",
    "split", "standardize", "stop", "stream", "sweep", "train", "vmap", "weight_perturbation",
]  # fmt: skip
