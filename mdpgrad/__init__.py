"""Exact policy gradients for tabular MDPs: differentiable, checked and swept.

Importing mdpgrad turns on JAX's 64-bit mode, unless the variable JAX_ENABLE_X64 is set.
"""

import os

import jax

from mdpgrad import envs, methods, plot, policies, stopping, theory
from mdpgrad.backend import own_code as _own_code
from mdpgrad.backend.errors import InputError, SolveError
from mdpgrad.backend.version import __version__
from mdpgrad.driver.optimize import optimize
from mdpgrad.driver.result import History, Result
from mdpgrad.driver.settings import model_key
from mdpgrad.driver.vary import vary
from mdpgrad.gradients.check import check_gradient
from mdpgrad.gradients.comparison import GradientReport
from mdpgrad.gradients.objective import objective, policy_gradient
from mdpgrad.gradients.second_order import check_hessian_product, check_natural_gradient
from mdpgrad.gradients.utility import Visitation
from mdpgrad.io.arrays import save
from mdpgrad.io.gymnasium_table import from_gymnasium
from mdpgrad.io.load import load
from mdpgrad.io.netcdf import load_results, save_results
from mdpgrad.io.peers import from_mdptoolbox, from_quantecon
from mdpgrad.model.mdp import MDP
from mdpgrad.sampling.check import EstimatorReport, check_estimator
from mdpgrad.sampling.rollout import Episodes, rollout
from mdpgrad.sweeps.one_run import params_of
from mdpgrad.sweeps.sweep import sweep
from mdpgrad.values.evaluation import Evaluation, evaluate
from mdpgrad.values.optimal import solve
from mdpgrad.values.softmax import log_softmax, softmax
from mdpgrad.values.solution import Solution

# A scoped switch would not do: the user's own `jit` rounds its inputs before mdpgrad sees them.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)
_own_code.note_as_imported()

__all__ = [
    "MDP",
    "Episodes",
    "EstimatorReport",
    "Evaluation",
    "GradientReport",
    "History",
    "InputError",
    "Result",
    "Solution",
    "SolveError",
    "Visitation",
    "__version__",
    "check_estimator",
    "check_gradient",
    "check_hessian_product",
    "check_natural_gradient",
    "envs",
    "evaluate",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "load",
    "load_results",
    "log_softmax",
    "methods",
    "model_key",
    "objective",
    "optimize",
    "params_of",
    "plot",
    "policies",
    "policy_gradient",
    "rollout",
    "save",
    "save_results",
    "softmax",
    "solve",
    "stopping",
    "sweep",
    "theory",
    "vary",
]
