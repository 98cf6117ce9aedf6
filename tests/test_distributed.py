"""A step on several workers: the same result as on one, for few collectives."""

import random

import pytest
import torch
from counting import Counter
from trainers import (
    ALONE,
    TOTAL_STEPS,
    assert_near,
    imaginary_workers,
    on_ranks,
    state_of,
    take_step,
    trainer_and_batches,
)

from yoloformer.loading.shares import deal
from yoloformer.recipes import load_config
from yoloformer.training.checkpoints import Progress
from yoloformer.training.defaults import resolve
from yoloformer.training.distributed import ProcessGroup
from yoloformer.training.trainer import Requests

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NOISY = {
    "model.attention": "mb",
    "regularizer.shake_shake": True,
    "regularizer.dropblock": True,
    "regularizer.dropblock_keep": 0.7,
    "optimizer.name": "sgd",
    "optimizer.average": 0.5,
}
# Of a batch of 6: whole, and unevenly on two workers; whole on two, and one of them shared on three; and shared by all.
NORM_BATCHES = (2, 3, 6)


def two_steps(group, dataset, norm_batch, joined_images=0):
    trainer, batches = trainer_and_batches(
        dataset, "scratch", group, "float64", joined_images, batch_size=6, norm_batch=norm_batch, **NOISY
    )
    losses = [list(take_step(trainer, batches, step).losses.values()) for step in (50, 51)]
    return state_of(trainer) | {"losses": torch.tensor(losses, dtype=torch.float64)}


def in_every_way(group, dataset):
    return [two_steps(group, dataset, norm_batch, joined_images=4) for norm_batch in NORM_BATCHES]


@pytest.fixture(scope="module")
def alone(shapes):
    return [two_steps(ALONE, shapes, norm_batch) for norm_batch in NORM_BATCHES]


@pytest.mark.parametrize(("device", "workers"), [("cpu", 2), ("cpu", 3), pytest.param("cuda", 2, marks=NEEDS_GPU)])
def test_ranks_sharing_a_device_give_one_workers_weights_with_whole_and_shared_micro_batches(
    shapes, alone, device, workers
):
    main, *others = on_ranks(in_every_way, workers, shapes, device=device)
    for state, expected in zip(main, alone, strict=True):
        assert_near(state, expected, 1e-9)
    for other in others:
        torch.testing.assert_close(other, main, rtol=0, atol=0)


def unbroken_and_resumed(group, dataset):
    (unbroken, batches), (resumed, _) = (
        trainer_and_batches(dataset, group=group, batch_size=6, norm_batch=2) for _ in range(2)
    )
    take_step(unbroken, batches, 50)
    resumed.load(unbroken.checkpoint(Progress()))
    for trainer in (unbroken, resumed):
        take_step(trainer, batches, 51)
    return state_of(unbroken), state_of(resumed)


def test_three_ranks_resume_bit_for_bit(shapes):
    """From three on, the order of a sum matters, and it follows DDP's buckets."""
    torch.testing.assert_close(*on_ranks(unbroken_and_resumed, 3, shapes)[0], rtol=0, atol=0)


class AlwaysDistributed(ProcessGroup):
    """NCCL refuses two ranks on one GPU, so on one GPU its only rank goes through every collective."""

    is_distributed = True


def through_collectives(group, dataset):
    return two_steps(AlwaysDistributed(**vars(group)), dataset, NORM_BATCHES[-1])


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), pytest.param("cuda", "nccl", marks=NEEDS_GPU)])
def test_a_rank_on_each_device_gives_one_workers_weights(shapes, alone, device, backend):
    workers = min(3, torch.cuda.device_count()) if device == "cuda" else 1
    for state in on_ranks(through_collectives, workers, shapes, device=device, backend=backend):
        assert_near(state, alone[-1], 1e-9)


def test_micro_batches_joined_in_one_pass_give_the_same_weights_for_hardly_more_ops_than_one(shapes, alone):
    assert_near(two_steps(ALONE, shapes, 2, joined_images=6), alone[0], 1e-9)
    one, apart, joined = (
        count_step(shapes, batch_size=size, norm_batch=2, joined_images=room).count("kernel")
        for size, room in ((2, 0), (16, 0), (16, 16))
    )
    assert joined < 2 * one and apart > 5 * one


def test_every_image_is_dealt_once_and_shared_only_when_it_must_be(shapes):
    rng = random.Random(0)
    for _ in range(300):
        norm_batch = rng.randint(2, 20)
        count = rng.randint(1, 12)
        config = resolve(load_config("scratch", {"batch_size": norm_batch * count, "norm_batch": norm_batch}), shapes)
        workers = rng.randint(1, min(40, config.batch_size))
        limit = rng.randint(2, 30)
        room = rng.randint(0, 100)
        shares = deal(config, workers, limit, room)
        assert len(shares) == (workers if norm_batch <= workers * limit else 0)
        dealt = [(one, image) for s in shares for one in s.micro_batches for image in range(norm_batch)[s.images]]
        assert not shares or sorted(dealt) == [divmod(place, norm_batch) for place in range(config.batch_size)]
        for rank, share in enumerate(shares):
            assert rank in share.ranks and share.passes * share.per_pass == len(share.micro_batches)
            assert 0 < share.images_per_pass <= (limit if share.per_pass == 1 else room)
            assert not share.is_shared or workers > count or norm_batch > limit


def count_step(dataset, recipe="scratch", group=ALONE, **settings):
    trainer, batches = trainer_and_batches(dataset, recipe, group, **settings)
    take_step(trainer, batches, 50)
    step = [batches[number] for number in range(trainer.share.passes)]
    with Counter() as counter:
        trainer.step(step, 51, TOTAL_STEPS)
    return counter


@pytest.mark.parametrize("recipe", ["finetune", "scratch"])
def test_more_workers_add_few_ops_and_their_all_reduces_overlap_backward(shapes, recipe):
    one = count_step(shapes, recipe, batch_size=2, norm_batch=2)
    for workers in (8, 64):
        with imaginary_workers(workers) as group:
            many = count_step(shapes, recipe, group, batch_size=2 * workers, norm_batch=2)
        assert 2 < many.count("collective") <= 8 and all(op.is_async for op in many.ops if op.kind == "collective")
        assert many.count("kernel") + many.count("collective") <= 1.1 * one.count("kernel")
        last_backward = max(place for place, op in enumerate(many.ops) if op.name == "convolution_backward")
        assert sum(op.kind == "collective" for op in many.ops[last_backward:]) == 1


def test_accumulated_passes_share_one_round_of_all_reduces(shapes):
    with imaginary_workers(2) as group:
        assert count_step(shapes, group=group, batch_size=12, norm_batch=2).count("collective") <= 8


def asks_from_the_last_rank(group, dataset):
    trainer, batches = trainer_and_batches(dataset, group=group, norm_batch=2)
    is_last = group.rank == group.world_size - 1
    before = state_of(trainer)
    trainer.network.backbone.stem.register_forward_hook(lambda *arguments: arguments[2] / (not is_last))
    result = trainer.step([batches[0]], 50, TOTAL_STEPS, Requests(stop=is_last)).result()
    torch.testing.assert_close(state_of(trainer), before, rtol=0, atol=0)
    return result.finite, result.requests


def test_one_workers_overflow_or_stop_reaches_all(shapes):
    assert on_ranks(asks_from_the_last_rank, 2, shapes) == [(False, Requests(stop=True, save=False))] * 2
