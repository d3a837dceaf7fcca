"""The epoch loop, for one model or many."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from gpunn.engines.backend import choose_device
from gpunn.engines.device import Device
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.fit import ModelFit
from gpunn.training.lbfgs import minimise
from gpunn.training.progress import ProgressBar
from gpunn.training.stacking import model_bytes
from gpunn.training.trainer import Trainer

_MOST_MODELS = 1 << 15  # a CUDA grid's second extent


@dataclass
class FitHooks:
    """What happens between epochs. The callback and the checkpoint find the fits' host states up to date."""

    callback: Callable[[], object] | None = None  # a true result stops the fits; it may also edit them
    checkpoint: Checkpoint | None = None
    shows_progress: bool = True
    independent: bool = False  # the fits are not one model's, so some may diverge while others go on


def train(fits: Sequence[ModelFit], hooks: FitHooks) -> None:
    """Run the fits to their ends, stacked where they can be. One that diverges is left with its `error`.

    Ctrl-C leaves every fit with usable weights, and is raised again.
    """
    Loop(fits, hooks).run()


class Loop:
    """The loop of one process. distributed.py overrides the methods at the end for several."""

    def __init__(self, fits: Sequence[ModelFit], hooks: FitHooks) -> None:
        self.fits, self.hooks = fits, hooks

    def run(self) -> None:
        try:
            with contextlib.closing(self._progress_bar()) as self._bar:
                for device, stack in self._stacks():
                    if self._running(stack):
                        with device.active():
                            self._train_stack(stack, device)
            if self.hooks.checkpoint and not self._has_diverged():
                for fit in self.fits:
                    fit.keep_best()
                self._save(self.hooks.checkpoint, is_last=True)
        finally:
            for fit in self.fits:
                fit.finish()

    def _train_stack(self, fits: Sequence[ModelFit], device: Device) -> None:
        if fits[0].hyperparameters.lbfgs_evaluations:
            minimise(fits[0], device, lambda: self._after_iteration(fits[0]))
            return
        with contextlib.closing(self._trainer(fits, device)) as trainer:
            trainer.load(fits)
            try:
                while running := self._running(fits):
                    trainer.drop_stopped()
                    trainer.run_epoch(partial(self._advance_bar, running[0]))
                    self._report(running)
                    self._between_epochs(trainer, fits)
            except KeyboardInterrupt:
                if trainer.fits:
                    trainer.wait()
                    trainer.pull()
                raise
            trainer.pull()

    def _between_epochs(self, trainer: Trainer, fits: Sequence[ModelFit]) -> None:
        checkpoint = self.hooks.checkpoint
        calls_back = self._any(self.hooks.callback is not None)
        saves = checkpoint is not None and self._any(checkpoint.is_due())
        if calls_back or saves:
            trainer.pull()
        if calls_back and not self._has_diverged() and self._call_back(fits):
            trainer.load(fits)
        if checkpoint and saves and not self._has_diverged():
            self._save(checkpoint, is_last=False)

    def _after_iteration(self, fit: ModelFit) -> None:
        self._report([fit])
        if self._any(self.hooks.callback is not None):
            self._call_back([fit])

    def _call_back(self, fits: Sequence[ModelFit]) -> bool:
        """Returns whether the callback changed what the device holds."""
        before = [(fit.state.parameters.copy(), _settings(fit)) for fit in fits]
        if self._any(bool(self.hooks.callback and self.hooks.callback())):
            for fit in fits:
                fit.run.ended = "callback"
        edits = (
            (fit.state.parameters != parameters).any() or _settings(fit) != settings
            for fit, (parameters, settings) in zip(fits, before)
        )
        return self._any(any(edits))

    def _has_diverged(self) -> bool:
        return not self.hooks.independent and any(fit.error for fit in self.fits)

    def _running(self, fits: Sequence[ModelFit]) -> list[ModelFit]:
        return [] if self._has_diverged() else [fit for fit in fits if not fit.run.ended]

    def _stacks(self) -> Iterator[tuple[Device, Sequence[ModelFit]]]:
        groups: dict[Hashable, list[ModelFit]] = {}
        for fit in self.fits:
            groups.setdefault(fit.stack_key(), []).append(fit)
        for group in groups.values():
            device = self._device(group[0])
            size = 1 if len(group) == 1 else self._stack_size(group, device)
            for start in range(0, len(group), size):
                yield device, group[start : start + size]

    def _progress_bar(self) -> ProgressBar:
        left = [
            (fit, fit.hyperparameters.epochs - fit.state.progress.epochs) for fit in self._running(self.fits)
        ]
        rows = self.fits[0].rows.total(sum(len(fit.rows) * epochs for fit, epochs in left)) if left else 0
        is_verbose = any(fit.hyperparameters.verbose for fit in self.fits)
        return ProgressBar(rows, self.hooks.shows_progress and not is_verbose)

    def _report(self, fits: Sequence[ModelFit]) -> None:
        for fit in fits:
            fit.print_lines()

    def _advance_bar(self, fit: ModelFit, rows: int) -> None:
        progress = fit.state.progress
        if progress.history.loss:
            self._bar.show(progress.epochs, progress.history.loss[-1])
        self._bar.advance(rows)

    def _any(self, flag: bool) -> bool:
        return flag

    def _device(self, fit: ModelFit) -> Device:
        return choose_device(fit.placement.device, fit.rows.data.X)

    def _stack_size(self, fits: Sequence[ModelFit], device: Device) -> int:
        with device.active():
            return max(1, min(_MOST_MODELS, device.free_bytes() // 2 // max(map(model_bytes, fits))))

    def _trainer(self, fits: Sequence[ModelFit], device: Device) -> Trainer:
        return Trainer(fits, device)

    def _save(self, checkpoint: Checkpoint, is_last: bool) -> None:
        checkpoint.save(is_last)


def _settings(fit: ModelFit) -> Hashable:
    return fit.hyperparameters, fit.state.dropout, fit.state.weight_averaging
