"""How the hierarchical learner scores candidate tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lifelong.core.mixed_model import Candidates, MixedModelPosterior, learned_rows
from torch_lifelong.core.probes import Probes
from torch_lifelong.learners.hierarchical.population import (
    SHRINKAGE,
    Population,
    Residuals,
    marginalise,
)
from torch_lifelong.learners.hierarchical.posterior import Prior, own_residuals
from torch_lifelong.numerics.information import given, half_logdet
from torch_lifelong.numerics.summary import Summary


def prior_misfit(priors: list[Prior], probes: Probes) -> Tensor:
    """Return each probe's squared Mahalanobis distance from its prior, per row."""
    design, response = probes.standardised(priors[0].moments)
    width = response.shape[-1]
    means = torch.stack([pad(prior.mean, (0, width - prior.mean.shape[1])) for prior in priors])
    covariances = torch.stack([prior.covariance + prior.mean_covariance for prior in priors])
    errors = marginalise(design, response - design @ means, covariances).response
    return errors.square().sum((1, 2)) / (priors[0].noise * probes.summaries.n_rows)


def mean_gain(priors: list[Prior], probes: Probes, targets: Probes | None) -> Tensor:
    """Return what each probe tells of the prior's mean, or of the targets' weights."""
    moments, covariance = priors[0].moments, priors[0].covariance
    rows = marginalise(*probes.standardised(moments), covariance).design
    mean_covariances = torch.stack([prior.mean_covariance for prior in priors])
    gain = half_logdet(rows @ mean_covariances @ rows.mT)
    if targets is not None:
        left = torch.zeros_like(gain)
        identity = torch.eye(len(covariance), dtype=gain.dtype, device=gain.device)
        distinct = mean_covariances[:1] if all(p is priors[0] for p in priors) else mean_covariances
        for target in marginalise(*targets.standardised(moments), covariance).design:
            # A target's weights are this view of the mean, plus a deviation of its own.
            view = identity - covariance @ target.T @ target
            rest = torch.stack([given(mean, view, view @ covariance) for mean in distinct])
            left += half_logdet(rows @ rest @ rows.mT)
        gain = len(targets.classes) * gain - left
    return gain * probes.columns.sum(1)


def mixed_model(
    candidates: Candidates,
    prior: Prior,
    population: Population,
    summaries: Sequence[Summary],
    residuals: Residuals,
    curvature: Tensor,
) -> MixedModelPosterior:
    """Return the model as it stands. A probe shows how noisy its task is."""
    ratios = residuals.ratio(prior.noise)[: len(summaries)]
    if candidates.probes and prior.likelihood.is_gaussian:
        shown = own_residuals(prior.for_newcomer(), candidates.probes.summaries, batched=True)
        ratios[: len(shown.squares)] = shown.ratio(prior.noise)
    # The plainest candidate is as if it were shrunk several times more than the next.
    shrinkages = ratios.new_tensor([4 * SHRINKAGE[0], *SHRINKAGE]).log()
    dof = len(prior.covariance) * float((population.evidence.softmax(0) @ shrinkages).exp())
    return MixedModelPosterior(
        prior.moments.design(candidates.x),
        curvature,
        *learned_rows(summaries, prior.moments),
        prior.noise * ratios,
        prior.noise * population.mean_prior.diag()[None],
        torch.ones_like(ratios)[:, None],
        prior.noise * prior.covariance,
        n_columns=prior.mean.shape[1],
        dof=dof,
    )
