import pytest
import torch
from torch import distributions

from torch_lifelong.core.likelihoods import LIKELIHOODS

REFERENCES = {
    "regression": lambda scores: distributions.Normal(scores[..., 0], 1.0),
    "binary": lambda scores: distributions.Bernoulli(logits=scores[..., 0]),
    "multiclass": lambda scores: distributions.Categorical(logits=scores),
}


@pytest.fixture(params=REFERENCES)
def case(request):
    """A likelihood, its twin in torch, two sets of scores for six rows, and the rows' ``y``."""
    likelihood = LIKELIHOODS[request.param]
    shape = (2, 6, 3 if likelihood.per_class else 1)
    scores = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    y = torch.arange(6) % 3 if likelihood.per_class else torch.arange(6.0).double() % 2
    return likelihood, REFERENCES[request.param], scores, y


def test_the_mean_is_torchs(case):
    likelihood, reference, scores, _ = case
    expected = reference(scores).probs if likelihood.has_classes else reference(scores).mean
    torch.testing.assert_close(likelihood.mean(scores), expected)


def test_the_log_probability_is_torchs_up_to_a_constant(case):
    likelihood, reference, scores, y = case
    gaps = likelihood.log_prob(scores, likelihood.targets(y, 3)) - reference(scores).log_prob(y)
    torch.testing.assert_close(gaps[0], gaps[1])


def test_the_expansion_has_the_gradient_of_the_log_probability(case):
    likelihood, reference, (scores, _), y = case
    response, weight = likelihood.expand(scores, likelihood.targets(y, 3).double())
    gradient = torch.func.grad(lambda each: reference(each).log_prob(y).sum())(scores)
    torch.testing.assert_close(weight[:, None] * (response - scores), gradient)
