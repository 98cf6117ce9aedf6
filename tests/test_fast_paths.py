"""Mixed precision, compilation and CUDA graphs against eager PyTorch, parameter by parameter."""

import sys
from contextlib import ExitStack

import pytest
import torch
from functorch.compile import make_boxed_func
from test_distributed import NEEDS_GPU
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from trainers import (
    assert_near,
    gradients_of,
    imaginary_workers,
    on_ranks,
    state_of,
    take_step,
    trainer_and_batches,
)

from yoloformer.model import mish
from yoloformer.training import fast_paths, sync_norm
from yoloformer.training.distributed import ProcessGroup
from yoloformer.training.fast_paths import FUSED_NORMS, FastPath, adopt_fastest, by_stage
from yoloformer.training.proof import Proof

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="compiling is for Linux only")

# The best anchor does not depend on the predictions, so rounding cannot change it.
STEADY = {"loss.assigner": "best_anchor", "optimizer.name": "sgd"}
SHAKEN = {"model.attention": "mb", "regularizer.shake_shake": True, "regularizer.dropblock": True}


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def adopting(paths, outcomes):
    return lambda trainer, batch: outcomes.append(adopt_fastest(trainer, paths, batch))


def unproven(path):
    return lambda trainer, _: path.apply(trainer, ExitStack(), [])


def after_two_steps(dataset, **options):
    trainer, batches = trainer_and_batches(dataset, **STEADY, **options)
    take_step(trainer, batches, 50)
    first = gradients_of(trainer)
    take_step(trainer, batches, 51)
    return first, state_of(trainer)


def test_fused_norms_give_eagers_gradients_and_statistics(shapes):
    fused, eager = (
        after_two_steps(shapes, precision="float64", prepare=prepare) for prepare in (unproven(FUSED_NORMS), None)
    )
    for actual, expected in zip(fused, eager, strict=True):
        assert_near(actual, expected, 1e-9)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_proof_passes_fused_norms_and_refuses_them_with_a_negated_mish_gradient(shapes, monkeypatch, precision):
    outcomes = []
    trainer_and_batches(shapes, precision=precision, image_size=128, prepare=adopting([FUSED_NORMS], outcomes))
    negated = sync_norm.WITH_MISH._replace(through_activation=lambda *inputs: -sync_norm._through_mish(*inputs))
    monkeypatch.setattr(sync_norm, "_compiled_with_mish", lambda: negated)
    trainer, _ = trainer_and_batches(
        shapes, precision=precision, image_size=128, prepare=adopting([FUSED_NORMS], outcomes)
    )
    assert outcomes[0] == (FUSED_NORMS, []) and outcomes[1][0] is None and "the gradient of" in outcomes[1][1][0]
    assert isinstance(trainer.network.backbone.stem.activation, mish.Mish)


def test_the_proof_sees_into_a_branch_that_starts_at_zero_and_finds_a_stale_replay(shapes):
    def zeroed_then(path):
        def prepare(trainer, batch):
            torch.nn.init.zeros_(trainer.network.backbone.stages[-1].blocks[0].attention.expand.norm.weight)
            outcomes.append(adopt_fastest(trainer, [path], batch))

        return prepare

    def negate_gate(trainer, undo, _):
        undo.enter_context(
            trainer.network.backbone.stages[-1].blocks[0].attention.gates.spatial.weight.register_hook(torch.neg)
        )

    def replay_first_input(trainer, undo, _):
        seen = []
        undo.enter_context(
            trainer.network.backbone.stem.register_forward_pre_hook(lambda _, x: seen.append(x) or seen[0])
        )

    outcomes = []
    for path in (FastPath("Negated", negate_gate), FastPath("Stale", replay_first_input, warm_up_passes=2)):
        trainer_and_batches(shapes, prepare=zeroed_then(path))
    assert [path for path, _ in outcomes] == [None, None] and "gates.spatial.weight" in outcomes[0][1][0]


def test_a_run_says_that_it_goes_on_without_a_path_that_failed(shapes, tmp_path, cli, monkeypatch):
    def fail(*_):
        raise RuntimeError("g++ was killed")

    monkeypatch.setattr(fast_paths, "fuse_norms_with_mish", fail)
    flags = ("--recipe", "scratch", "--image-size", 64, "--epochs", 1, "--mlflow", "false", "--device", "cpu")
    outcome = cli("train", shapes.location, "--out", tmp_path, *flags, "--compile")
    assert outcome.code == 0 and "Compilation is off" in outcome.out and "g++ was killed" in outcome.out
    assert "compiled" not in outcome.out


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("finetune", {"batch_size": 16, "norm_batch": 2}),
        ("scratch", {"batch_size": 32, "norm_batch": 2, "joined_images": 4, **SHAKEN}),
        ("paper", {"batch_size": 16}),
    ],
    ids=["finetune", "scratch", "paper"],
)
def test_every_recipe_traces_on_eight_workers_without_a_break_or_a_recompile(shapes, recipe, settings):
    graphs = []
    outcomes = []
    counters.clear()
    path = by_stage(backend=lambda graph, _: graphs.append(graph) or graph)
    with imaginary_workers(8) as group:
        trainer, batches = trainer_and_batches(shapes, recipe, group, prepare=adopting([path], outcomes), **settings)
        for step in range(2):
            trainer.step([batches[step]], step, 100)
    assert outcomes == [(path, [])]
    assert not counters["graph_break"] and len(graphs) == len(trainer.network.parts())
    staged = {parameter for part in trainer.network.parts() for parameter in part.parameters()}
    assert staged == set(trainer.network.parameters())


def test_stages_release_their_gradients_to_the_all_reduce_in_turn(shapes):
    events = []

    def counted(graph, _):
        return make_boxed_func(lambda *inputs: events.append("backward") or graph(*inputs))

    path = by_stage(backend=aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=counted))
    with imaginary_workers(8) as group, pytest.MonkeyPatch.context() as patch:
        trainer, batches = trainer_and_batches(shapes, group=group, prepare=unproven(path), batch_size=16, norm_batch=2)
        reduce = torch.distributed.all_reduce
        patch.setattr(torch.distributed, "all_reduce", lambda *a, **k: events.append("reduce") or reduce(*a, **k))
        events.clear()
        take_step(trainer, batches, 0)
    assert events.count("reduce") > 4 and events[-2:] == ["backward", "reduce"]


def compiled_and_eager(group, dataset, backend, graphs, precision, cases):
    results = []
    for settings in cases:
        outcomes = []
        options = {"group": group, "precision": precision, **settings}
        compiled = after_two_steps(dataset, prepare=adopting([by_stage(graphs, backend)], outcomes), **options)
        results.append((outcomes[0][1], compiled, after_two_steps(dataset, **options)))
    return results


def assert_compiled_equals_eager(ranks, share):
    for notes, compiled, eager in (case for rank in ranks for case in rank):
        assert notes == []
        for actual, expected in zip(compiled, eager, strict=True):
            assert_near(actual, expected, share)


JOINED = {"batch_size": 8, "norm_batch": 2, "joined_images": 4, **SHAKEN}
SHARED = {"batch_size": 5}


def test_compiled_gradients_equal_eagers_on_two_ranks(shapes):
    ranks = on_ranks(compiled_and_eager, 2, shapes, "aot_eager", False, "float64", [JOINED, SHARED])
    assert_compiled_equals_eager(ranks, 1e-9)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize(("graphs", "settings"), [(True, JOINED), (False, SHARED)], ids=["graphs", "shared"])
def test_generated_kernels_give_eagers_gradients_on_two_ranks(shapes, device, graphs, settings):
    """In float64, since a first step's rounding in float32 moves the second step's gradient by percents."""
    ranks = on_ranks(compiled_and_eager, 2, shapes, "inductor", graphs, "float64", [settings], device=device)
    assert_compiled_equals_eager(ranks, 1e-6)


def one_shared_norm(group):
    torch.manual_seed(0)
    norm = sync_norm.SyncBatchNorm(torch.nn.BatchNorm2d(32).double(), group, images=5)
    own = (2 + torch.randn(5, 32, 2, 2, dtype=torch.float64)).chunk(2)[group.rank]
    gradients = []
    for forward in (norm, torch.compile(norm)):
        norm.reset_running_stats()
        x = own.clone().requires_grad_()
        forward(x).pow(3).sum().backward()
        gradients.append(x.grad)
    return gradients


def test_a_shared_norms_generated_backward_pass_does_not_read_the_updated_statistics():
    for eager, compiled in on_ranks(one_shared_norm, 2):
        torch.testing.assert_close(compiled, eager)


def fails_on_one_rank(group, dataset):
    def backend(graph, _):
        if group.rank == 1:
            raise RuntimeError("no space for the kernel")
        return graph

    outcomes = []
    fallen_back = after_two_steps(dataset, group=group, prepare=adopting([by_stage(backend=backend)], outcomes))
    torch.testing.assert_close(fallen_back, after_two_steps(dataset, group=group), rtol=0, atol=0)
    return outcomes[0]


def test_when_one_of_two_ranks_with_shared_norms_cannot_compile_both_go_on_in_eager(shapes):
    for path, (note,) in on_ranks(fails_on_one_rank, 2, shapes):
        assert path is None and "no space for the kernel" in note


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "bfloat16"), *(pytest.param("cuda", name, marks=NEEDS_GPU) for name in ("float16", "bfloat16"))],
)
def test_mixed_precision_gives_float64s_losses_and_stage_by_stage_its_gradients(shapes, device, precision):
    group = ProcessGroup(torch.device(device), 1)
    (mixed, batches), (exact, _) = (
        trainer_and_batches(shapes, group=group, precision=name, image_size=128, **STEADY)
        for name in (precision, "float64")
    )
    losses = [take_step(trainer, batches, 0).losses for trainer in (mixed, exact)]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)
    proof = Proof(mixed, batches[0])
    proof.trainer = exact
    proof.check()
