import pytest

from tests.review.shelf import Shelf


@pytest.fixture
def shelf(tmp_path, capsysbinary, monkeypatch):
    return Shelf(tmp_path, capsysbinary, monkeypatch)
