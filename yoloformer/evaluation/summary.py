"""The scores of `eval` as a table, for the terminal and for the page."""

from typing import Any

from yoloformer.evaluation.coco import FIGURES
from yoloformer.terminal import Table, say, show_table


def figure(value: float | None, absent: str = "", places: int = 4) -> str:
    return absent if value is None else f"{value:.{places}f}"


def class_table(report: dict[str, Any]) -> Table:
    at, classes = round(report["iou"] * 100), report["classes"]
    rows = [
        [n, s["boxes"], figure(s["voc"], "no true box"), figure(s["voc07"], "left out")] for n, s in classes.items()
    ]
    mean = [f"mAP{at}", sum(s["boxes"] for s in classes.values()), figure(report["voc"]), figure(report["voc07"])]
    return Table(["Class", "Boxes", f"AP{at} area", f"AP{at} 11-point"], [*rows, mean])


def show_scores(report: dict[str, Any]) -> None:
    say(f"Scores on the {report['split']} split, {report['images']:,} images\n")
    show_table(*class_table(report))
    for names in (FIGURES[:6], FIGURES[6:]):
        say("COCO  " + "  ".join(f"{name} {figure(report['coco'][name], 'n/a')}" for name in names))
    for note in report["notes"]:
        say(f"Note: {note}")
