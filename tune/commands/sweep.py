"""`yoloformer sweep`."""

import argparse

from pipelines.placement import on_a_cluster
from pipelines.tracker import tracking_uri
from tune.definition import NAMED, Design
from tune.record import Sweep, Trial, plan_sweep
from tune.report.collect import collect
from tune.search import check_search
from yoloformer import recipes
from yoloformer.commands.flags import add_settings, count, given_settings
from yoloformer.config import Config, Placement
from yoloformer.cores import available_cores
from yoloformer.data.dataset import Dataset
from yoloformer.errors import UserError
from yoloformer.storage import Location, require_lasting
from yoloformer.terminal import say, show_table
from yoloformer.training import requirements

SETTLED = ("finished", "diverged", "stopped early")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME|FILE DATASET --out DIR [--seeds N] [--dry-run] [any flag of train]"
    parser.add_argument("sweep", metavar="NAME|FILE", help=f"{', '.join(NAMED)} or a YAML file")
    parser.add_argument("dataset", metavar="DATASET", help="a prepared dataset")
    parser.add_argument("--out", required=True, metavar="DIR", help="repeat the command to resume it")
    parser.add_argument("--seeds", type=count, metavar="N", help="runs of each arm of an ablation [3]")
    parser.add_argument("--trials", type=count, metavar="N", help="trials of a search")
    parser.add_argument("--dry-run", action="store_true", help="show the trials and what they need")
    parser.add_argument("--recipe", metavar="NAME|FILE", help="in place of the sweep's own")
    add_settings(parser, Placement, "placement of each trial")
    add_settings(parser, Config, "settings for all trials")


def run(arguments: argparse.Namespace) -> None:
    design = Design.read(arguments.sweep, arguments.recipe, given_settings(arguments, Config))
    placement = recipes.validated(Placement, given_settings(arguments, Placement))
    dataset, out = Dataset.open(arguments.dataset), Location.of(arguments.out)
    design.definition.trials = arguments.trials or design.definition.trials
    sweep, trials = plan_sweep(design, dataset, arguments.seeds, out, placement.workers[1])
    if arguments.seeds if sweep.is_search else arguments.trials:
        raise UserError("--seeds is for an ablation, and --trials for a search. Drop the other.")
    _check(design, sweep, trials, dataset, out, placement)
    for name, reason in sweep.left_out.items():
        say(f"Left out {name}: {reason}")
    pending = [trial for trial in trials if sweep.status_of(trial, out) not in SETTLED]
    count_left = len(pending)
    if sweep.is_search:
        settled = sum(sweep.status_of(trial, out) in SETTLED for trial in sweep.trials().values())
        count_left = max(design.definition.trials, len(sweep.arms)) - settled
    if arguments.dry_run:
        _show_plan(design, sweep, count_left, dataset, out, placement)
    else:
        say(f"{count_left} trials to run." if count_left else "Every trial has already ended.")
        _run_and_report(design, sweep, pending if count_left else None, dataset, out, placement)


def _check(
    design: Design, sweep: Sweep, trials: list[Trial], dataset: Dataset, out: Location, placement: Placement
) -> None:
    require_lasting(out, "--out")
    if not dataset.size("val") and not dataset.size("test"):
        raise UserError(f"{dataset.location} has neither val nor test, so no trial would have a score.")
    if sweep.is_search:
        check_search(design, dataset, sweep)
    for config in {trial.key: trial.config for trial in trials}.values() or [sweep.resolve(design.config({}), dataset)]:
        requirements.check_settings(config, placement)
        requirements.check_starting_weights(config)
        requirements.check_dataset(config, dataset)
    dataset.check_shards()
    if placement.mlflow:
        tracking_uri(out)


def _run_and_report(
    design: Design, sweep: Sweep, pending: list[Trial] | None, dataset: Dataset, out: Location, placement: Placement
) -> None:
    """With `pending` None, it only reports."""
    mirror, status = None, "FAILED"
    if placement.mlflow:
        from tune.tracking import SweepMirror

        mirror = SweepMirror(out)
    try:
        if pending is None:
            sweep.write(out)
        else:
            from tune.runner import run_trials

            run_trials(design, sweep, pending, dataset, out, placement)
        from tune.report.output import suggest_training, write_report

        if mirror:  # it would take a core from the timing of the arms
            mirror.stop_following()
        device = "auto" if on_a_cluster() else placement.device  # a head node often has no GPU
        analysis = write_report(collect([out]), out.name, out / "report", None, device)
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        if mirror:
            mirror.close(status, out / "report" if status == "FINISHED" else None)
    suggest_training(analysis, out / "report")


def _show_plan(design: Design, sweep: Sweep, left: int, dataset: Dataset, out: Location, placement: Placement) -> None:
    import torch

    from pipelines import capacity, cluster
    from yoloformer.training.planning import planned_steps

    def length(config: Config) -> str:
        return (
            f"{config.minutes:g} minutes"
            if config.minutes
            else f"{planned_steps(sweep.resolve(config, dataset), dataset.size('train')):,} steps"
        )

    if sweep.is_search:
        spans = [[name, *span.model_dump(exclude_none=True).popitem()] for name, span in design.space.items()]
        show_table(["Setting", "Drawn by", "From"], spans)
        say(f"Each trial takes at most {length(design.config({}))}.")
    else:
        rows = [[title, t.name, length(t.config), sweep.status_of(t, out)] for title, t in sweep.trials().items()]
        show_table(["Trial", "Folder", "Length", "Status"], rows)
    fewest, most = placement.workers
    if on_a_cluster():
        with cluster.connected():
            nodes = capacity.possible_nodes()
    else:
        nodes = [{"CPU": max(available_cores(), placement.least_cpus), "GPU": torch.cuda.device_count()}]
    request = capacity.worker_request(placement, nodes)
    workers = f"{fewest} to {most} workers" if fewest < most else f"{most} worker{'s' * (most > 1)}"
    gigabytes = sum(shard.bytes for part in dataset.manifest.splits.values() for shard in part.shards) / 1e9
    say(f"{left} trials to run. Each needs {workers} of {request}, and {gigabytes:.2f} GB of cache on its nodes.")
    say(f"There is room for {request.room_on(nodes) // fewest} at a time.")
