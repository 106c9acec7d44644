import sys

import pytest

from skmeta.datasets import make_orders


def test_without_pandas_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r'needs pandas.*pip install "\.\[datasets\]"'):
        make_orders(5)
