"""The report as one page that needs no other file. All that comes from a run passes through `escape`."""

import base64
from html import escape
from pathlib import Path
from typing import Any

from tools.report.comparison import Comparison, by_kind
from tools.report.curves import charts_of
from tools.report.glossary import BASELINE_MEANINGS, score_of, split_baseline
from tools.report.runs import Run
from tools.report.verdicts import TONES, VERBS, Margin, margins_of, remarks, verdict

PAGES = Path(__file__).parent
INTRODUCTION = (
    "Scores are on held-out episodes, each beside baselines that learn nothing. A model beats one only if the 95% "
    "interval of its margin leaves out zero, and the margin is over 0.1 dB, one point or 1%."
)
FACTS = {
    "command": "Command",
    "commit": "Commit",
    "hardware": "Hardware",
    "versions": "Versions",
    "parameters": "Parameters",
    "train_seconds": "Seconds of training",
    "peak_memory_gb": "Peak memory, GB",
}


def text(words: Any, style: str = "", tag: str = "div") -> str:
    return f'<{tag} class="{style}">{escape(str(words))}</{tag}>'


def table(heading: list[str], rows: list[list[str]], style: str = "") -> str:
    """Cells are HTML already. On a narrow screen, those of a "stacked" table go one under another."""
    head = "".join(f"<th>{escape(title)}" for title in heading)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    return f'<div class="wide"><table class="{style}"><thead><tr>{head}<tbody>{body}</table></div>'


def media(file: Path, meaning: str, controls: str = "") -> str:
    raw = base64.b64encode(file.read_bytes()).decode()
    if file.suffix == ".mp4":
        source = f'src="data:video/mp4;base64,{raw}"'
        return f'<video autoplay loop muted playsinline {controls} aria-label="{escape(meaning)}" {source}></video>'
    return f'<img alt="{escape(meaning)}" src="data:image/png;base64,{raw}">'


def meaning_of_picture(run: Run, name: str) -> str:
    return run.model.pictures.get(name, f"A sample of this script's own: {name}.")


def outcome(margin: Margin) -> str:
    return text(VERBS[margin.outcome], TONES[margin.outcome], "b")


def judgement(run: Run) -> str:
    words, tone = verdict(run)
    return text(words, f"verdict {tone}") + text(" ".join(remarks(run)), "faint small")


def overview_row(run: Run, number: int) -> list[str]:
    picture = [media(file, meaning_of_picture(run, name)) for name, file in list(run.samples().items())[:1]]
    about = f'<a href="#run{number}">{escape(run.model.title)}</a>' + text(run.model.job)
    about += text(f"{run.name}, on {run.data}" if run.data else run.name, "faint small")
    score = score_of(run.headline)
    value = text(score.text(run.scores[run.headline]), "big") if run.headline else ""
    value += text(f"{score.title}. {score.direction}", "faint small") if run.headline else ""
    margins = [margin for margin in margins_of(run) if margin.key == run.headline]
    if run.status == "diverged":
        margins = []
    lines = [f"<div>{outcome(m)} {escape(m.baseline)}: {text(m.size, 'whole', 'span')}</div>" for m in margins]
    return ["".join(picture), about, value, "".join(lines), judgement(run)]


def margins_table(run: Run) -> str:
    rows = []
    last_key = None
    for margin in margins_of(run):
        score = margin.score
        about = text(f"{score.title}: {score.text(margin.value)}", "strong")
        about += text(f"{score.meaning} {score.direction}", "faint small")
        theirs = text(score.text(margin.baseline_value), "whole", "span")
        against = f"{outcome(margin)} {escape(margin.baseline)}, at {theirs}"
        against += text(BASELINE_MEANINGS[margin.ending], "faint small")
        size = text(margin.size, "whole", "span") + " " + text(f"({margin.interval})", "faint small", "span")
        rows.append([about if margin.key != last_key else "", against, size])
        last_key = margin.key
    return table(["Score", "Baseline", "Margin, with its 95% interval"], rows, "stacked margins") if rows else ""


def other_scores(run: Run) -> str:
    compared = {margin.key for margin in margins_of(run)}
    rows = []
    for key, value in run.scores.items():
        if split_baseline(key)[0] not in compared and not key.startswith(("margin/", "horizon/")):
            score = score_of(key)
            about = text(score.title) + text(f"{score.meaning} Key: {key}", "faint small")
            rows.append([about, text(score.text(value), "whole")])
    return f"<details><summary>Other scores</summary>{table(['Score', 'Value'], rows)}</details>" if rows else ""


def origin(run: Run) -> str:
    facts = {title: run.summary[key] for key, title in FACTS.items() if key in run.summary}
    rows = [
        [text(title, "whole"), text(f"{value:,}" if isinstance(value, int) else value)]
        for title, value in facts.items()
    ]
    return f"<details><summary>Where it came from</summary>{table(['', ''], rows)}</details>"


def run_card(run: Run, number: int, charts: str) -> str:
    figures = []
    for name, file in run.samples().items():
        meaning = meaning_of_picture(run, name)
        figures.append(f"<figure>{media(file, meaning, 'controls')}{text(meaning, '', 'figcaption')}</figure>")
    parts = [
        text(run.name, "", "h3"),
        judgement(run),
        margins_table(run),
        f'<div class="figures">{"".join(figures)}</div>',
    ]
    return f'<section class="card" id="run{number}">{"".join(parts)}{charts}{other_scores(run)}{origin(run)}</section>'


def flag_text(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else "none" if value is None else str(value)


def comparison_card(comparison: Comparison, charts: str) -> str:
    flags = comparison.differing_flags()
    rows = []
    for number, recipe in enumerate(comparison.recipes):
        own = "; ".join(f"{name}: {flag_text(values[number])}" for name, values in flags.items())
        rows.append([text(recipe.name, "strong"), text(recipe.text(comparison.score)), text(own or "none", "small")])
    parts = [text("Which is better", "", "h3"), *(text(warning, "verdict bad") for warning in comparison.warnings())]
    parts.append(text(comparison.conclusion(), "verdict"))
    parts.append(
        table(["Runs", f"{comparison.score.title}. {comparison.score.direction}", "What differs"], rows, "stacked")
    )
    return f'<section class="card">{"".join(parts)}{charts}</section>'


def section(own: list[Run], everything: list[Run]) -> str:
    charts = f'<div class="charts">{charts_of(own)}</div>'
    parts = [text(own[0].model.title, "", "h2")]
    if own[0].model.note:
        parts.append(text(own[0].model.note, "faint", "p"))
    if len(own) > 1:
        parts.append(comparison_card(Comparison(own), charts))
    parts += [run_card(run, everything.index(run), charts if len(own) == 1 else "") for run in own]
    return "".join(parts)


def document(title: str, parts: list[str]) -> str:
    style = "".join((PAGES / name).read_text(encoding="utf-8") for name in ("base.css", "report.css"))
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>{escape(title)}</title><link rel="icon" href="data:,"><style>{style}</style>',
        f"<h1>{escape(title)}</h1>",
    ]
    return "\n".join(head + parts) + "</html>"


def page(runs: list[Run]) -> str:
    kinds = list(by_kind(runs).values())
    rows = [overview_row(run, runs.index(run)) for own in kinds for run in own]
    heading = ["", "Model", "Score", "Against its baselines", "Verdict, on all its scores"]
    parts = [
        f'<div class="card">{table(heading, rows, "stacked overview")}</div>',
        text(INTRODUCTION, "faint small", "p"),
        *(section(own, runs) for own in kinds),
    ]
    return document("flatworld report", parts)
