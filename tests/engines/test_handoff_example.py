import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.slow

pytest.importorskip("transformers")


def test_a_real_model_gives_the_same_tokens_across_a_handoff(folder):
    done = subprocess.run([sys.executable, ROOT / "examples/handoff.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The handoff was delivered" in done.stdout
    assert "The tokens are the same" in done.stdout
