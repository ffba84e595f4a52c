"""The plots and the README's headline follow from the tables of docs/performance.md."""

from statistics import geometric_mean

import pytest

pytest.importorskip("matplotlib")

from tests.benchmarks import figures


@pytest.mark.parametrize("engine", ["vLLM", "SGLang"])
def test_the_headline_is_the_mean_of_the_table(engine):
    rates = [[figures.numbers(cell)[0] for cell in row[2:]] for row in figures.table(engine)]
    gains = [geometric_mean(row[2] / row[other] for row in rates) for other in (0, 1)]
    (line,) = (
        each for each in (figures.DOCS.parent / "README.md").read_text().splitlines() if each.startswith(f"| {engine} ")
    )
    assert line.endswith(f"| {gains[0]:.2f}x | {gains[1]:.2f}x |")


def test_the_plots_show_every_cell():
    assert [len(axes.patches) for axes in figures.speculation().axes] == [18, 18]
    assert [len(line.get_ydata()) for axes in figures.step().axes for line in axes.lines] == [4] * 12
