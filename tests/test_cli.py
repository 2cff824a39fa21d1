import re

from matplotlib import image
from typer.testing import CliRunner

from gamp_jax.cli import app


def test_the_demo_follows_its_prediction_and_recovers_the_photograph(tmp_path):
    figure = tmp_path / "figure.png"
    result = CliRunner().invoke(
        app, ["demo", "--output", str(figure), "--size", "100000", "--side", "48"]
    )
    assert result.exit_code == 0
    gaps = [float(gap) for gap in re.findall(r"([+-][\d.]+)%", result.output)]
    assert len(gaps) == 20
    assert abs(gaps[-1]) < 8  # One run of this size scatters by about 2.3%.
    assert float(re.search(r"AMP ([\d.]+) dB", result.output)[1]) > 20
    assert image.imread(figure).std() > 0.1


def test_the_demo_refuses_an_output_that_it_could_not_write(tmp_path):
    for output in ("missing/figure.png", "figure.txt"):
        assert CliRunner().invoke(app, ["demo", "--output", str(tmp_path / output)]).exit_code == 2
