import pytest
import torch

from rnnkit.kernels import target as targets


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=list(targets.runnable()))
def target(request):
    """Runs a test once for each instruction set that this processor can execute."""
    with targets.use(request.param):
        yield targets.host()
