import json

import pytest
from seeded_fits import FITS, PATH
from test_release_pickles import assert_answers


@pytest.mark.filterwarnings("ignore::skmeta.CertificateWarning")
@pytest.mark.parametrize("name", FITS)
def test_a_fresh_fit_gives_the_numbers_of_the_release(name):
    make, X = FITS[name]
    assert_answers(make(), X, json.loads(PATH.read_text())[name])
