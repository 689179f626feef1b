import re

import pytest

from tests.checkpoints.jobs import entries, tracker
from tests.support.recipes import each_runner
from tests.support.training import losses


@each_runner
@pytest.mark.timeout(1200)
def test_the_four_runs_of_the_recipe(run, corpus, tmp_path):
    variables = {"DATA": corpus / "text_text_document", "SAVE_DIR": tmp_path}
    variables |= {"TOKENIZER_MODEL": corpus / "tokenizer.model"}
    log = run("checkpoint.sh", variables, "--verbose")

    saved, loaded, background, resumed = re.split(r"(?m)^Run \d: ", log)[1:]
    steps = [list(losses(each)) for each in (saved, loaded, background, resumed)]
    assert steps == [list(range(a, b + 1)) for a, b in ((1, 10), (11, 20), (1, 15), (16, 20))]
    assert (tracker(tmp_path / "torch"), tracker(tmp_path / "torch_dist")) == ("10", "15")
    assert entries(tmp_path / "torch_dist") == [f"iter_{step:07d}" for step in (5, 10, 15)]
    assert re.search(r"saves_in_background \.+ True", background)
    assert background.count("successfully saved checkpoint") == 3
    # Runs 1 and 3 train the same model, so a load that lost the weights would show at step 11.
    assert losses(loaded)[11] == pytest.approx(losses(background)[11], abs=1e-3)
    assert losses(resumed)[16] == pytest.approx(losses(loaded)[16], abs=0.01)
