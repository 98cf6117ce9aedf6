"""Compilation and CUDA graphs. Each must give eager PyTorch's results on this machine before a run uses it."""

import textwrap
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from yoloformer.loading.loader import Batch
from yoloformer.support.torch_internals import compiling_stages, is_compiler_failure
from yoloformer.training.proof import Proof
from yoloformer.training.sync_norm import fuse_norms_with_mish
from yoloformer.training.trainer import Trainer

SIZES_WORTH_GRAPHS = ("nano", "small")  # their kernels are shorter than the host takes to launch them


@dataclass(frozen=True)
class FastPath:
    name: str
    apply: Callable[[Trainer, ExitStack, list[Exception]], None]
    """Changes the trainer's network, and leaves on the stack what undoes that. It may list failures and go on."""
    warm_up_passes: int = 0
    """Before it runs as it will from then on."""


def by_stage(graphs: bool = False, backend: Any = "inductor") -> FastPath:
    """Compiled whole, the network would release all gradients at the end of backward, too late to overlap."""
    mode = "reduce-overhead" if graphs else None
    compiler = partial(torch.compile, dynamic=False, backend=backend, mode=mode)
    name = "Compilation with CUDA graphs" if graphs else "Compilation"
    return FastPath(name, partial(_compile_stages, compiler), warm_up_passes=2 if graphs else 0)


def _compile_stages(compiler: Callable[..., Any], trainer: Trainer, undo: ExitStack, failures: list[Exception]) -> None:
    torch.compiler.reset()  # the stages share their code, and an earlier run's would count against its recompile limit
    # Each pass may overwrite what the graphs gave in the last one.
    undo.enter_context(trainer.network.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin()))
    for stage in trainer.network.parts():
        stage.forward = _CompiledForward(stage, compiler(stage.forward), failures)
        undo.callback(delattr, stage, "forward")


class _CompiledForward:
    """A stage that fails to compile runs eagerly this once, or workers that share its norms would wait for ever."""

    def __init__(self, stage: nn.Module, compiled: Callable[..., Any], failures: list[Exception]) -> None:
        self.eager = stage.forward
        self.compiled = compiled
        self.failures = failures

    def __call__(self, *inputs: Any) -> Any:
        if not self.failures:
            try:
                with compiling_stages():  # so that this call meets every failure
                    return self.compiled(*inputs)
            except Exception as error:
                if not is_compiler_failure(error):
                    raise
                self.failures.append(error)
        return self.eager(*inputs)


def _fuse_norms(trainer: Trainer, undo: ExitStack, failures: list[Exception]) -> None:
    fuse_norms_with_mish(trainer.network, trainer.norm_group, trainer.config.norm_batch, trainer.dtype, undo)


FUSED_NORMS = FastPath("Compilation", _fuse_norms)


def candidates(trainer: Trainer) -> list[FastPath]:
    """Fastest first. On a CPU whole stages take minutes to compile, and norm and Mish give most of the gain."""
    if trainer.group.device.type == "cpu":
        return [FUSED_NORMS]
    # A worker whose recording failed among collectives would leave the others waiting.
    shared = any(trainer.group.all_gather(trainer.share.is_shared))
    graphs = trainer.config.model.size in SIZES_WORTH_GRAPHS and not shared
    return [by_stage(graphs=True), by_stage()] if graphs else [by_stage()]


def adopt_fastest(trainer: Trainer, paths: Sequence[FastPath], batch: Batch) -> tuple[FastPath | None, list[str]]:
    """The first path that proves itself on every worker, and a note on each that did not.

    It spoils the trainer's weights, so load a checkpoint afterwards.
    """
    proof = Proof(trainer, batch)
    notes: list[str] = []
    for path in paths:
        with ExitStack() as undo:
            failures: list[Exception] = []
            fault = _first_fault(trainer, partial(path.apply, trainer, undo, failures))
            fault = fault or _first_fault(trainer, partial(_prove, proof, path, failures))
            if not fault:
                undo.pop_all()
                return path, notes
        notes.append(f"{path.name} is off, since it failed its check against eager PyTorch: {fault}")
    return None, notes


def _prove(proof: Proof, path: FastPath, failures: list[Exception]) -> None:
    proof.check(path.warm_up_passes)
    if failures:
        raise failures[0]


def _first_fault(trainer: Trainer, attempt: Callable[[], None]) -> str | None:
    """Of any worker, so that all take the same path."""
    fault = None
    try:
        attempt()
    except Exception as error:  # a compiler, a driver and a graph capture each fail in their own way
        fault = textwrap.shorten(str(error) or repr(error), 200)
    return next(filter(None, trainer.group.all_gather(fault)), None)
