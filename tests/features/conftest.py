import pytest

from datapipes_ext.features import counting, encoders, encoding, jagged, text
from datapipes_ext.kernels import words

from ..kernels.test_loops import from_source

UNCOMPILED = from_source("words")


@pytest.fixture(params=["compiled", "uncompiled"])
def loops(request):
    """The loops over words, which the package then uses too."""
    chosen = words if request.param == "compiled" else UNCOMPILED
    with pytest.MonkeyPatch.context() as patch:
        for module in (counting, encoders, encoding, jagged, text):
            for name in {"Lexicon", "Words", "flatten", "spell"} & vars(module).keys():
                patch.setattr(module, name, getattr(chosen, name))
        yield chosen
