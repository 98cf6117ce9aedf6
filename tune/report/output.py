"""Writing a report's files, and showing it in the terminal."""

from pathlib import Path

import yaml

from tune.report import charts, tables
from tune.report.analysis import Analysis
from tune.report.collect import Collection
from tune.report.latency import milliseconds_per_image
from yoloformer import pages
from yoloformer.devices import find_device
from yoloformer.storage import Location
from yoloformer.terminal import say, short, show_table, suggest

RECIPE = "best.yaml"
LEGEND = (
    "± is half a 95% interval over seeds and images, with Holm's correction on differences. "
    "Detectable is the true difference that would be found four times in five."
)


def write_report(found: Collection, name: str, out: Location, baseline: str | None, device: str) -> Analysis:
    pages.require_replaceable(out / "index.html", "report")
    analysis = Analysis(found, baseline)
    arms, effects, notes = tables.arm_table(analysis), tables.effect_table(analysis), analysis.notes()
    latency = milliseconds_per_image(list(analysis.scored.values()), device)
    summary = f"Area mAP50 on the {analysis.split} split, {analysis.images:,} images. Baseline: {analysis.baseline}."
    best, recipe = "No config is chosen, since the runs share no val split.", ""
    if arm := analysis.best_on_val:
        best = f"Best on val: {arm.name}, at {analysis.val_means[arm.name]:.4f}. Its recipe is {RECIPE}."
        recipe = yaml.safe_dump(arm.config.model_dump(exclude={"seed"}), sort_keys=False)
    pages.write_page(
        Path(__file__).with_name("page.html"),
        out / "index.html",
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
    (out / RECIPE).write_bytes(recipe.encode()) if recipe else (out / RECIPE).remove()
    shown = [arms, effects] if effects.rows else [arms]
    paragraphs = [tables.markdown_text(summary), *map(tables.as_markdown, shown)]
    paragraphs += map(tables.markdown_text, (LEGEND, *notes, best))
    (out / "report.md").write_bytes(("\n\n".join(paragraphs) + "\n").encode())
    (out / "arms.csv").write_bytes(tables.as_csv(analysis, latency).encode())

    say(f"\n{summary}\n")
    for table in shown:
        show_table(*table)
    for line in (LEGEND, *(f"Note: {note}" for note in notes), f"Wrote {short(out / 'index.html')}", best):
        say(line)
    return analysis


def suggest_training(analysis: Analysis, out: Location) -> None:
    if arm := analysis.best_on_val:
        dataset = Location.of(next(iter(arm.runs.values())).launch.dataset)
        suggest("train", dataset, "--recipe", out / RECIPE, "--out", "runs/best")
