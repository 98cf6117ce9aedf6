"""The report's charts, as data URIs."""

from collections import defaultdict
from statistics import fmean

from matplotlib.figure import Figure

from tune.report.analysis import Analysis
from tune.report.collect import ReportArm
from tune.statistics import BETTER, WORSE
from yoloformer.pages.charts import chart_uri, new_chart, series_style

VERDICT_COLORS = {BETTER: "#2f855a", WORSE: "#c53030"}


def differences(analysis: Analysis) -> str:
    figure = new_chart(9, 1 + 0.35 * len(analysis.comparisons))
    axes = figure.add_subplot()
    base = analysis.means[analysis.baseline].value
    for row, (name, one) in enumerate(analysis.comparisons.items()):
        color = VERDICT_COLORS.get(one.verdict, "#4a5568")
        seeds = analysis.scores[name].by_seed
        axes.errorbar(one.difference, row, xerr=one.margin, fmt="o", color=color, capsize=3)
        axes.plot(seeds - base, [row + 0.2] * len(seeds), "|", color=color, alpha=0.6)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(analysis.comparisons)), list(analysis.comparisons))
    axes.set(xlabel=f"mAP50, less that of {analysis.baseline}", ylim=(len(analysis.comparisons) - 0.4, -0.6))
    return chart_uri(figure)


def by_class(analysis: Analysis) -> str:
    labels = list(analysis.class_means[analysis.baseline])
    figure = new_chart(min(20, 7 + 0.3 * len(labels)), _height(analysis))
    width = 0.8 / len(analysis.scored)
    axes = figure.add_subplot(ylabel="AP50")
    for index, (name, own) in enumerate(analysis.class_means.items()):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(labels))]
        hatch = ("", "//", "..")[index // 10 % 3]
        axes.bar(places, list(own.values()), width, color=series_style(index)["color"], hatch=hatch, label=name)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
    return _with_legend(figure)


def learning_curves(analysis: Analysis) -> str:
    figure = new_chart(13, _height(analysis))
    for axes, metric in zip(figure.subplots(1, 2), ("val/mAP50", "loss"), strict=True):
        for index, arm in enumerate(analysis.scored.values()):
            style = series_style(index, markersize=0 if metric == "loss" else 3)
            axes.plot(*_mean_curve(arm, metric), label=arm.name, linewidth=1.2, **style)
        axes.set(xlabel="Epoch", ylabel=metric.replace("/", " "))
    return _with_legend(figure)


def against_latency(analysis: Analysis, latency: dict[str, float]) -> str:
    figure = new_chart(9, _height(analysis))
    axes = figure.add_subplot(xlabel="Milliseconds an image", ylabel=f"{analysis.split} mAP50")
    for index, (name, mean) in enumerate(analysis.means.items()):
        style = series_style(index, linestyle="")
        axes.errorbar(latency[name], mean.value, mean.margin(), capsize=3, label=name, **style)
    return _with_legend(figure)


def _mean_curve(arm: ReportArm, metric: str) -> tuple[list[float], list[float]]:
    values = defaultdict(list)
    for row in (row for one in arm.runs.values() for row in one.run.metrics() if metric in row):
        values[row["epoch"]].append(row[metric])
    return sorted(values), [fmean(values[epoch]) for epoch in sorted(values)]


def _height(analysis: Analysis) -> float:
    return max(4, 0.23 * len(analysis.scored))


def _with_legend(figure: Figure) -> str:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", fontsize="small")
    return chart_uri(figure)
