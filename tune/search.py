"""A search: Optuna suggests settings, and ASHA stops the trials that trail on val."""

from typing import Any

from tune.definition import Design, Span
from tune.record import Sweep, Trial
from yoloformer.config import differences
from yoloformer.dataset.reader import Dataset
from yoloformer.support.errors import UserError

FIRST_RUNG_PERCENT = 20


def suggested_trial(design: Design, sweep: Sweep, dataset: Dataset, values: dict[str, Any]) -> Trial:
    config = design.config(values)
    return Trial(sweep.arm_of(config, dataset).key, sweep.resolve(config, dataset))


def check_search(design: Design, dataset: Dataset, sweep: Sweep) -> None:
    if not dataset.size("val") or design.config({}).validation.split != "val":
        raise UserError("A search chooses on val alone. Use a dataset with a val split, and --validation.split val.")
    if not design.space:
        raise UserError(f"The flags fix every setting that {design.name} searches. Drop one, or use `train`.")
    for name, span in design.space.items():
        for value in span.extremes if span.choice else [*span.extremes, span.extremes[0] * (1 + 1e-6) + 1e-9]:
            design.config({name: value})
    for arm, values in zip(sweep.arms.values(), _earlier_values(design, sweep), strict=True):
        before = Trial(arm.key, arm.config).with_seed(sweep.seeds[0]).config
        if changes := differences(before.flattened(), sweep.resolve(design.config(values), dataset).flattened()):
            raise UserError(f"--out holds another search: {'; '.join(changes)}. Choose another --out.")


def search_options(design: Design, sweep: Sweep) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tune's space, and the fields of its `TuneConfig`."""
    import ray.tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    def domain(span: Span) -> object:
        if span.choice:
            return ray.tune.choice(span.choice)
        return (ray.tune.loguniform if span.log else ray.tune.uniform)(*span.extremes)

    earlier = _earlier_values(design, sweep)
    # Earlier trials come first and replay their scores. The sampler's seed moves on, or it would suggest them again.
    searcher = OptunaSearch(points_to_evaluate=earlier, seed=(sweep.seeds[0] + len(earlier)) % 2**32)
    # The limit lies past the end, so that a trial at 100% goes on to save and score its weights.
    scheduler = ASHAScheduler("percent", max_t=101, grace_period=FIRST_RUNG_PERCENT, reduction_factor=2)
    return {name: domain(span) for name, span in design.space.items()}, {
        "metric": "val",
        "mode": "max",
        "search_alg": searcher,
        "scheduler": scheduler,
        "num_samples": max(design.definition.trials, len(earlier)),
    }


def _earlier_values(design: Design, sweep: Sweep) -> list[dict[str, Any]]:
    return [{name: arm.config.flattened()[name] for name in design.space} for arm in sweep.arms.values()]
