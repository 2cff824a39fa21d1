"""The same models in Tree-AMP (sphinxteam/tramp), for use where it is importable."""

import importlib.util


def is_available():
    return importlib.util.find_spec("tramp") is not None


def error(name, alpha):
    """The error at the uninformed fixed point."""
    from tramp.algos import ConstantInit, StateEvolution
    from tramp.channels import MarchenkoPasturChannel, ReluChannel
    from tramp.likelihoods import AbsLikelihood, GaussianLikelihood, SgnLikelihood
    from tramp.priors import BinaryPrior, GaussBernoulliPrior, GaussianPrior
    from tramp.variables import SISOVariable as Variable

    prior, likelihood = {
        "linear": (GaussBernoulliPrior(size=None, rho=0.4), GaussianLikelihood(y=None, var=1e-4)),
        "noiseless linear": (
            GaussBernoulliPrior(size=None, rho=0.4),
            GaussianLikelihood(y=None, var=1e-10),
        ),
        "sign": (GaussianPrior(size=None), SgnLikelihood(y=None)),
        "perceptron": (BinaryPrior(size=None), SgnLikelihood(y=None)),
        "phase retrieval": (GaussianPrior(size=None), AbsLikelihood(y=None)),
        "two layers": (GaussianPrior(size=None), GaussianLikelihood(y=None, var=0.1)),
        "two sparse layers": (
            GaussBernoulliPrior(size=None, rho=0.3),
            GaussianLikelihood(y=None, var=1e-10),
        ),
    }[name]
    chain = prior @ Variable(id="x")
    if "layers" in name:
        chain = (
            chain
            @ MarchenkoPasturChannel(alpha=2.0)
            @ Variable(id="u")
            @ ReluChannel()
            @ Variable(id="h")
        )
    chain = chain @ MarchenkoPasturChannel(alpha=alpha) @ Variable(id="z") @ likelihood
    evolution = StateEvolution(chain.to_model())
    evolution.iterate(max_iter=200, initializer=ConstantInit(a=0.1))
    return evolution.get_variable_data(id="x")["v"]
