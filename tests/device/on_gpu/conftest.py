import warnings

import pytest

import gradsweep


@pytest.fixture(autouse=True)
def _warnings_stay_in_the_results():
    warnings.simplefilter("ignore", gradsweep.GradsweepWarning)
