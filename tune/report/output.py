"""Writing a report's files."""

from pathlib import Path

import yaml

from tune.report import charts, tables
from tune.report.analysis import Analysis
from tune.report.collect import Collection, ReportArm
from tune.report.latency import milliseconds_per_image
from tune.report.result import ArmResult, Report, require_report_folder
from yoloformer.pages.render import PAGE_NAME, write_page
from yoloformer.recipes import BEST
from yoloformer.support.devices import find_device
from yoloformer.support.storage import Location
from yoloformer.support.terminal import short

LEGEND = (
    "± is half a 95% interval over seeds and images, with Holm's correction on differences. "
    "Detectable is the true difference that would be found four times in five."
)


def write_report(collection: Collection, name: str, out: Location, baseline: str | None, device: str) -> Report:
    require_report_folder(out)
    analysis = Analysis(collection, baseline)
    arms = tables.arm_table(analysis)
    effects = tables.effect_table(analysis)
    notes = analysis.notes()
    latency = milliseconds_per_image(list(analysis.scored.values()), device)
    summary = f"Area mAP50 on the {analysis.split} split, {analysis.images:,} images. Baseline: {analysis.baseline}."
    best = "No config is chosen, since the runs share no val split."
    recipe = ""
    if arm := analysis.best_on_val:
        best = f"Best on val: {arm.name}, at {analysis.val_means[arm.name]:.4f}. Its recipe is {BEST}."
        recipe = yaml.safe_dump(arm.config.model_dump(exclude={"seed"}), sort_keys=False)
    write_page(
        Path(__file__).with_name("page.html"),
        out,
        "report",
        name=name,
        summary=summary,
        legend=LEGEND,
        notes=notes,
        arms=arms,
        effects=effects,
        classes=tables.class_table(analysis),
        settings=tables.settings_table(analysis),
        charts={
            "differences": charts.differences(analysis) if analysis.comparisons else None,
            "by_class": charts.by_class(analysis),
            "curves": charts.learning_curves(analysis),
            "latency": charts.against_latency(analysis, latency),
        },
        device=find_device(device).type.upper(),
        best=best,
        recipe=recipe,
    )
    if recipe:
        (out / BEST).write_bytes(recipe.encode())
    else:
        (out / BEST).remove()
    shown = [arms, effects] if effects.rows else [arms]
    paragraphs = [tables.markdown_text(summary), *map(tables.as_markdown, shown)]
    paragraphs += map(tables.markdown_text, (LEGEND, *notes, best))
    (out / "report.md").write_bytes(("\n\n".join(paragraphs) + "\n").encode())
    (out / "arms.csv").write_bytes(tables.as_csv(analysis, latency).encode())

    notes = [f"Note: {note}" for note in notes]
    return Report(
        location=out,
        split=analysis.split,
        baseline=analysis.baseline,
        arms={arm.name: _arm_result(analysis, arm) for arm in analysis.arms if arm.runs},
        best=analysis.best_on_val.name if analysis.best_on_val else None,
        recipe=out / BEST if recipe else None,
        blocks=[f"\n{summary}\n", *shown, LEGEND, *notes, f"Wrote {short(out / PAGE_NAME)}", best],
    )


def _arm_result(analysis: Analysis, arm: ReportArm) -> ArmResult:
    name = arm.same_as or arm.name
    first = next(iter(arm.runs.values()))
    return ArmResult(
        config=arm.config,
        dataset=Location.of(first.launch.dataset),
        runs={seed: one.run.location for seed, one in arm.runs.items()},
        voc=float(analysis.means[name].value),
        margin=analysis.means[name].margin(),
        comparison=analysis.comparisons.get(name),
    )
