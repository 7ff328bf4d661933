from matplotlib.image import imread

from steelyard.demos import sugiyama


def test_demo_writes_figures_and_prints_errors(tmp_path, capsys):
    sugiyama.run_demo(tmp_path / "[new]", run_count=2)
    paths = list((tmp_path / "[new]").iterdir())
    printed = capsys.readouterr().out
    assert len(paths) == 5
    assert all(imread(path).std() > 0.05 and str(path) in printed for path in paths)
    assert "Mean of 2 runs" in printed
