import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from torch_lifelong import Task, load
from torch_lifelong.core.bandit import Bandit
from torch_lifelong.core.likelihoods import Gaussian
from torch_lifelong.core.task import KINDS
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Hierarchical
from torch_lifelong.testing.fixtures import expect_same, related_tasks, saved, taught
from torch_lifelong.utils.random import RandomStream

TWO = [[1.0, 0.0], [0.0, 1.0]]


@pytest.mark.slow
def test_the_learned_prior_more_than_halves_the_late_regret():
    totals = np.zeros(2)
    for seed in range(3):
        learner = Hierarchical()
        for turn, task in enumerate(synthetic.related(n_tasks=24, n_rows=100, seed=seed).tasks()):
            solution, regrets = learner.play(Bandit.of(task), seed)
            learner.update(solution)
            if turn >= 18:
                totals += [regrets.sum(), Hierarchical().play(Bandit.of(task), seed)[1].sum()]
    assert totals[0] < totals[1] / 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_supervised_tasks_help_a_bandit_which_then_helps_prediction(kind):
    tasks = related_tasks(kind, 16, 100)
    learner, totals = taught(Hierarchical(), tasks[:10]), np.zeros(2)
    for task in tasks[10:]:
        bandit = Bandit.of(task[:30] if kind == "multiclass" else task)
        solution, regrets = learner.play(bandit)
        totals += [regrets.sum(), Hierarchical().play(bandit)[1].sum()]
        learner.update(solution)
    assert totals[0] < 0.7 * totals[1]

    def error(name, task):
        return (learner.predict(name, task.x) - task.targets().squeeze(1)).square().mean()

    assert sum(error(t.name, t) for t in tasks[10:]) < sum(error(None, t) for t in tasks[10:])


@pytest.mark.parametrize("kind", KINDS)
def test_no_reward_of_an_unchosen_action_reaches_the_learner(kind):
    *tasks, last = related_tasks(kind, 4, 60)
    bandit, first, second = Bandit.of(last), *(taught(Hierarchical(), tasks) for _ in range(2))
    episode = first.start(last.name, last.classes if kind == "multiclass" else None)
    solution = episode.play(bandit)[0]
    chosen = torch.eye(bandit.rewards.shape[1], dtype=torch.bool)[episode._actions]  # arms 0, 1, 2
    hidden = replace(bandit, rewards=bandit.rewards.where(chosen, torch.nan))
    first.update(solution)
    second.update(second.play(hidden)[0])
    expect_same(saved(first), saved(second), "a hidden reward mattered")


def test_an_episode_leaves_the_summary_of_its_chosen_rows():
    *tasks, last = related_tasks("regression")
    played, told = (taught(Hierarchical(), tasks) for _ in range(2))
    before, random = saved(played), torch.get_rng_state()
    episode, rows = played.start(last.name), []
    for start in range(0, 20, 4):
        rows.append(start + episode.act(last.x[start : start + 4]))
        episode.observe(last.y[rows[-1]])
    expect_same(before, saved(played), "playing changed the learner")
    assert torch.equal(random, torch.get_rng_state())
    played.update(episode.solution())
    expect_same(saved(played), saved(taught(told, [last[np.array(rows)]])), "the summaries differ")
    for again in (episode.solution, lambda: episode.act(last.x)):
        with pytest.raises(InputError, match="has been learned"):
            again()


def test_draws_have_the_posteriors_mean_and_variance():
    *tasks, last = related_tasks("regression")
    belief = taught(Hierarchical(), tasks).belief("new", Gaussian(), (), last[:4])
    draws, moments = RandomStream(last.x, 0), belief.prior.moments
    scores = torch.stack([belief.drawn_scores(last.x, draws) for _ in range(2000)])[..., 0]
    variance = belief.prior.noise * belief.variance(moments.design(last.x))
    assert torch.allclose(scores.var(0), variance, rtol=0.15)
    assert torch.allclose(scores.mean(0) + moments.mean[-1], belief(last.x), atol=0.1)


def test_a_bad_reward_is_refused_and_changes_nothing():
    def run(mistakes):
        learner = Hierarchical()
        episode = learner.start("a")
        for turn in range(8):
            if mistakes:
                with pytest.raises(InputError, match="answers no action"):
                    episode.observe(1.0)
            action = episode.act(TWO)
            for bad in [np.nan, np.inf, None, "much", [1, 2]] * mistakes:
                with pytest.raises(InputError, match="reward"):
                    episode.observe(bad)
            episode.observe(action + turn / 10)
        learner.update(episode.solution())
        return saved(learner)

    expect_same(run(True), run(False), "a refused reward left a trace")


def test_arms_are_labels_and_only_those_on_offer_are_chosen():
    learner = Hierarchical()
    for arms in (["tea", "milk"], ["milk", "soup", "jam"], None):
        episode = learner.start("a", arms)
        for _ in range(15):
            arm = episode.act([1.0])
            assert arm in (arms or learner.classes("a"))
            episode.observe(arm == "milk")
        learner.update(episode.solution())
    assert learner.classes("a")[learner.predict("a", [[1.0]]).argmax()] == "milk"
    episode = learner.start("b")
    assert episode.act([1.0], among=["jam"]) == "jam"
    with pytest.raises(InputError, match="0 or 1"):
        episode.observe(0.5)


def test_an_episode_survives_its_task_being_learned_meanwhile():
    learner = Hierarchical()
    episode = learner.start("a", ["tea", "coffee"])
    for turn in range(40):
        x = turn % 2 - 0.5
        episode.observe(episode.act([x]) == ("tea" if x > 0 else "coffee"))
    episode.solution()  # which is never applied
    learner.learn(Task("a", [[-1], [1], [0]], ["coffee", "tea", "beer"], "multiclass"))
    learner.update(episode.solution())
    assert learner.classes("a")[learner.predict("a", [[1]]).argmax()] == "tea"

    taught(
        learner, [Task(name, [[1], [-1]] * 9, ["coffee", "tea"] * 9, "multiclass") for name in "bc"]
    )
    later = (learner.start("a", ["tea", "coffee", "milk"], seed=seed) for seed in range(10))
    assert {each.act([1.0], among=["tea", "coffee"]) for each in later} == {"tea"}


@pytest.mark.parametrize("x", [[1.0, 0.0], [[1.0]], [[np.nan, 0.0]], np.empty((0, 2))])
def test_bad_features_are_refused(x):
    with pytest.raises(InputError, match=r"^x "):
        taught(Hierarchical(), [Task("a", TWO, [1, 2])]).start("b").act(x)


@pytest.mark.slow
def test_a_multiclass_table_is_played_in_part_as_bandits(command, shops, tmp_path):
    shops["sold"] = np.array(["low", "mid", "top"])[np.digitize(shops.price, [3.5, 6.5])]
    shops.to_csv(tmp_path / "t.csv", index=False)
    job = "data.path=t.csv data.task=shop data.target=sold data.bandit=0.5"
    command("train", job, "out=a")
    bandits = pd.read_csv(tmp_path / "a/bandits.csv", dtype={"task": str}, keep_default_na=False)
    assert bandits.task.tolist() == load(tmp_path / "a").learner.names[1::2]
    figures = json.loads((tmp_path / "a/summary.json").read_text())["bandits"]["all"]
    assert figures["regret"] == bandits.regret.sum() / 48 < figures["afresh_regret"]
    for key, cause in (("learner=ella", "hierarchical"), ("curriculum=infomax", "reads labels")):
        with pytest.raises(SystemExit, match=cause):
            command("train", job, key)
