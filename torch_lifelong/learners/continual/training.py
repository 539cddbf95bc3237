"""The gradient steps of one task, which call the strategies' hooks."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.errors import InputError
from torch_lifelong.extractors.base import training
from torch_lifelong.learners.continual.head import grown
from torch_lifelong.learners.continual.run import Run
from torch_lifelong.learners.continual.step import Batch, Step
from torch_lifelong.learners.continual.strategy import Strategy
from torch_lifelong.learners.neural.distributed import average_buffers, sum_gradients
from torch_lifelong.numerics.summary import cat_padded

# The optimisers whose state for a new output is zeros. Others start afresh when the head grows.
_FROM_ZEROS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
_HOOKS = ("draw", "task_loss", "penalty", "after_backward", "after_step")
# Takes the mean loss since the last report, the number of the step and the loss scaler's state.
Report = Callable[[float, int, dict[str, Any]], None]


class Training(Run):
    """A run that takes its steps under some strategies."""

    def learn(
        self, strategies: Sequence[Strategy], progress: dict[str, Any], report: Report
    ) -> None:
        """Call all the hooks and take the steps, resuming from any ``progress`` that was saved."""
        self._strategies, self._report = list(strategies), report
        self._hooked = {hook: self._overriding(hook) for hook in _HOOKS}
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.may_overflow)
        if scaler_state := progress.get("precision"):
            self._scaler.load_state_dict(scaler_state)
        start = progress.get("step", 0)
        if not start:
            for strategy in strategies:
                strategy.before_task(self)
        for strategy in strategies:
            strategy.before_steps(self)
        with torch.enable_grad():
            self.train(start)
        for strategy in strategies:
            strategy.after_task(self)

    def train(self, start: int) -> None:
        """Take the steps from ``start`` on, and report the mean loss at intervals."""
        total, n_summed = self.head.bias.new_zeros(()), 0
        with self._optimising(start) as scheduler, training(self.network, True):
            self._idle = self._idle_heads()
            for index, batch in enumerate(self._batches(start), start + 1):
                self.reseed(index)
                total, n_summed = total + self._step(batch), n_summed + 1
                if scheduler:
                    scheduler.step()
                if index % self._setup.report_every == 0 or index == self.n_steps:
                    self._check_finite(float(total))
                    self._report(float(total) / n_summed, index, self._scaler.state_dict())
                    total, n_summed = torch.zeros_like(total), 0
        self.reseed(-1)

    def _idle_heads(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the other tasks' outputs, if no loss would hold them against weight decay."""
        is_held = self._hooked["penalty"] or any(part.keeps_rows for part in self._strategies)
        if self.scenario != "task" or is_held or not self.optimizer.defaults.get("weight_decay"):
            return []
        rows = (self.owners != self.task).nonzero()[:, 0]
        return [(weight, rows, weight.detach()[rows]) for weight in self.head.parameters()]

    def _overriding(self, hook: str) -> list[Any]:
        """Return the strategies that override a hook, with the early ones first."""
        ordered = sorted(self._strategies, key=lambda strategy: not strategy.is_early)
        default = getattr(Strategy, hook)
        return [strategy for strategy in ordered if getattr(type(strategy), hook) is not default]

    def _batches(self, start: int) -> Iterator[Batch]:
        """Return the rows of each step from ``start`` on."""
        random, positions = torch.Generator().manual_seed(self._key), list[Tensor]()
        size = self._setup.batch_size  # a single last row joins the batch before, for batch norms
        starts = list(range(size, self.n_rows - (size > 1), size))
        while len(positions) < self.n_steps:
            positions += torch.randperm(self.n_rows, generator=random).tensor_split(starts)
        positions = positions[start : self.n_steps]
        if self._replacement is not None:
            return map(self._replacement.take, (rows.to(self.device) for rows in positions))
        plan = [(rows, seed) for seed, rows in enumerate(positions, self._key + start)]
        return map(self.rows, positions, self._loader.stream(plan))

    @contextmanager
    def _optimising(self, start: int) -> Iterator[Any]:
        """Open the optimiser as it was left, and give its schedule at the first step, if any."""
        optimiser = self._setup.optimiser
        is_grown = not start and len(self.head.units) > self.n_old_units
        if is_grown and optimiser.kind not in _FROM_ZEROS:
            self.reset_optimizer()
        with optimiser.resumed(self.parameters.values()) as self.optimizer:
            for parameter in self.head.parameters() if is_grown else ():
                state = self.optimizer.state.get(parameter, {})
                shaped = (k for k, v in state.items() if getattr(v, "ndim", -1) == parameter.ndim)
                state.update({key: grown(state[key], parameter) for key in shaped})
            with warnings.catch_warnings():  # torch also warns when the scaler skips a step
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                scheduler = self._setup.scheduled(self.optimizer, self.n_steps)
                if scheduler:
                    for _ in range(start):
                        scheduler.step()
                yield scheduler
            self.optimizer.zero_grad()
        self.optimizer = None

    def _step(self, batch: Batch) -> Tensor:
        hooked, steps, losses = self._hooked, dict[Any, Step](), []
        drawn = {drawer: rows for drawer in hooked["draw"] if (rows := drawer.draw(self, batch))}
        parts = [batch.inputs, *(rows.inputs for rows in drawn.values())]

        def closure() -> Tensor:
            for parameter in self.parameters.values():
                parameter.grad = None
            inputs, all_logits = self._forward(cat_padded(parts) if drawn else batch.inputs)
            logits, *others = all_logits.split(list(map(len, parts))) if drawn else (all_logits,)
            other_logits = dict(zip(drawn, others, strict=True))
            for strategy in self._strategies:
                drawn_logits = other_logits.get(strategy, logits)
                steps[strategy] = Step(batch, logits, drawn.get(strategy), drawn_logits, inputs)
            offers = (strategy.task_loss(self, steps[strategy]) for strategy in hooked["task_loss"])
            loss = next((offer for offer in offers if offer is not None), None)
            loss = self.loss(logits, batch) if loss is None else loss
            for strategy in hooked["penalty"]:
                if (penalty := strategy.penalty(self, steps[strategy])) is not None:
                    loss = loss + penalty
            self._backward(loss)
            losses.append(loss.detach())
            return loss

        if isinstance(self.optimizer, torch.optim.LBFGS):
            self.optimizer.step(closure)
        else:
            closure()
            self._scaler.step(self.optimizer)
            self._scaler.update()
        with torch.no_grad():
            for parameter, rows, values in self._idle:
                parameter[rows] = values
            for strategy in hooked["after_step"]:
                strategy.after_step(self, steps[strategy])
            average_buffers(self.network)
        return losses[0]

    def _backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()
        sum_gradients(self.network.parameters())
        self._scaler.unscale_(self.optimizer)
        if changing := self._hooked["after_backward"]:
            for parameter in self.parameters.values():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            for strategy in changing:
                strategy.after_backward(self)
        if self._setup.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._setup.clip)

    def _check_finite(self, loss: float) -> None:
        if not (math.isfinite(loss) and self.head.bias.isfinite().all()):
            raise InputError(
                f"Training diverged on task {self._name!r}. Lower the learning rate or a "
                "strategy's strength, or set learner.clip."
            )
