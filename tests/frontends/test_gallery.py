"""Each page of the gallery passes its own check."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("own_drivers")

GALLERY = Path(__file__).parents[2] / "examples" / "gallery"
PAGES = sorted(page.stem for page in GALLERY.glob("*.py") if page.stem != "timing")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
PLACES = [("host", "cpu"), pytest.param("cuda", "cuda", marks=[pytest.mark.gpu, NO_GPU])]


@pytest.mark.parametrize(("target", "device"), PLACES)
@pytest.mark.parametrize("page", PAGES)
def test_a_page_passes_its_check(page, target, device):
    runpy.run_path(str(GALLERY / f"{page}.py"))["check"](target, device)
